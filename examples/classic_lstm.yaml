# The tutorial model: embedding 50 -> 2 x LSTM 50 -> 6 classes. From the repository's root:
#   lightning-ext fit --config examples/classic_lstm.yaml [--data.train_file trec/train.csv]
model:
  class_path: lightning_ext.SequenceClassifier
  init_args:
    embedding_dim: 50
    encoder:
      class_path: lightning_ext.encoders.RNNEncoder
      init_args: {cell: lstm, hidden_size: 50, num_layers: 2, bidirectional: false}
    pooling: last
    num_classes: 6
    learning_rate: 0.01
data:
  class_path: examples.synthetic.TextClassificationData
  init_args: {batch_size: 42}
