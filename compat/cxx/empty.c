/* NIXL's clients name three more libraries. Ours hold nothing: libnixl.so has their symbols. */
typedef int translation_units_may_not_be_empty;
