"""XLA flags that cut the time to compile tiny CPU programs, which is most of the suite's."""

QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
