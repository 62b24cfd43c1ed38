quantization_config:
  execution_mode: graph
  global_config:
    op_input_spec:
      '*':
        dtype: int8
        qscheme: symmetric
        granularity:
          type: per_tensor
    op_output_spec:
      '*':
        dtype: int8
        qscheme: symmetric
        granularity:
          type: per_tensor
    op_state_spec:
      weight:
        dtype: int4
        qscheme: symmetric
        granularity:
          type: per_channel
          axis: 0
    qat_schedule:
      enable_observer: 0
      enable_fake_quant: 1
      disable_observer: 3
