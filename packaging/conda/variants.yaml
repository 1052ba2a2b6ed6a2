c_compiler: [gcc]
c_compiler_version: ["14"] # the newest that nvcc 12.9 accepts
cxx_compiler: [gxx]
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
