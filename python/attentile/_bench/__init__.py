"""The measurements behind `python -m attentile bench` and `python -m attentile fp8`.

`catalogue` says what to run. Dense attention's rows are `workloads`, the three `contenders` modules
say who runs them, and `runner` checks and times them with `inputs`, `checks` and `timing`. Other
operators' rows (`prepare_query`, `indexer`, `sparse_rows`) follow `operator_rows`, and
`operator_runner` runs them. `ceilings` and `targets` give the yardsticks; `results`, `standing`,
`table`, `markdown` and `plot` present the figures without needing a device.

`fp8_parts` measures each option of `fp8_attention` on `fp8_inputs`, and `fp8_report` presents that.
"""
