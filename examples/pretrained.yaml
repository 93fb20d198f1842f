# Fine-tune a Hugging Face encoder, which needs the extra `transformers`. From the repository's root:
#   lightning-ext fit --config examples/pretrained.yaml [--data.train_file train.csv]
model:
  class_path: lightning_ext.SequenceClassifier
  init_args:
    encoder:
      class_path: lightning_ext.encoders.PretrainedEncoder
      init_args:
        name: sentence-transformers/all-MiniLM-L6-v2
        learning_rate: 1.0e-4
    learning_rate: 3.0e-3
    dropout: 0.1
    label_smoothing: 0.1
data:
  class_path: examples.synthetic.TextClassificationData
trainer:
  max_epochs: 5
