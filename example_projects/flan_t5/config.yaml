seed_everything: 0
trainer:
  precision: guarded16
  max_steps: 8
  log_every_n_steps: 1
  enable_checkpointing: false
  enable_model_summary: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_amp_guard.LossScaleMonitor
    - class_path: example_projects.common.Progress
model:
  name: google/flan-t5-small
  learning_rate: 0.0003
data:
  modules: [math, operator, os.path, statistics]
  batch_size: 4
