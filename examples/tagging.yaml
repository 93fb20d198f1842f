# A tag for each word, from CoNLL-style files such as WNUT 2017's. From the repository's root:
#   lightning-ext fit --config examples/tagging.yaml \
#     [--data.train_file wnut17train.conll --data.val_file emerging.dev.conll]
model:
  class_path: lightning_ext.TokenClassifier
data:
  class_path: examples.synthetic.TokenClassificationData
