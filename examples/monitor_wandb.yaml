# python examples/monitor.py --config examples/monitor_wandb.yaml
# Needs the wandb extra, and either `wandb login` or WANDB_MODE=offline.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: lightning-ext-monitor
  callbacks:
    - class_path: lightning_ext.MovingAverageSummary
      init_args: {keys: [train/accuracy]}
    - class_path: lightning_ext.HistogramSummary
      init_args: {every_n_steps: 50, activations: true, updates: true}
    - class_path: lightning_ext.SummaryCollector
      init_args: {every_n_steps: 10}
    - class_path: lightning_ext.SummaryCollector
      init_args: {collection: heavy, every_n_epochs: 1}
    - class_path: lightning_ext.GradientFlowCheck
