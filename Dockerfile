# One image for NVIDIA, AMD or no GPU: Towline opens whichever runtime the container is given.
#   docker build -t towline . && docker run --rm towline
# BASE can be any Debian or Ubuntu image whose Python is 3.11 or later, such as one with ROCm.
ARG BASE=debian:bookworm-slim

FROM debian:bookworm AS tools
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates dpkg-dev g++ git make pkg-config python3-dev python3-venv
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/micromamba
WORKDIR /project

FROM tools AS wheels
COPY . /project
RUN make "wheel-$(uname -m)" wheel-compat

FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates ibverbs-providers libfabric1  python3-venv && rm -rf /var/lib/apt/lists/*
COPY --from=wheels /project/dist /opt/towline/wheels
ENV PATH=/opt/towline/bin:$PATH
RUN python3 -m venv /opt/towline && pip install --no-index /opt/towline/wheels/*.whl
CMD ["towline", "doctor"]
