# python examples/monitor.py --config examples/monitor_comet.yaml
# Needs the comet extra, and either COMET_API_KEY or COMET_START_ONLINE=false.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.CometLogger
    init_args:
      project: lightning-ext-monitor
      prefix: null  # or the default logger's empty one carries over, and Comet adds a "_"
    dict_kwargs:
      log_env_details: false  # or Comet asks cloud providers about the machine, even offline
  callbacks:
    - class_path: lightning_ext.MovingAverageSummary
      init_args: {keys: [train/accuracy]}
    # Comet uploads a file for each histogram, so ask for fewer.
    - class_path: lightning_ext.HistogramSummary
      init_args: {every_n_epochs: 1, exclude: ["*.bias"], statistics: [rms]}
    - class_path: lightning_ext.SummaryCollector
      init_args: {every_n_steps: 10}
    - class_path: lightning_ext.SummaryCollector
      init_args: {collection: heavy, every_n_epochs: 1}
    - class_path: lightning_ext.GradientFlowCheck
