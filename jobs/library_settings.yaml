# Each library's own settings. Lists are swept.
loader: [webdataset, streaming, hf, litdata]
dataset: text
step: sleep:20  # stands in for a GPU whose step takes 20 ms
options:
  prefetch_factor: [2, 8]  # for every loader that takes it
  webdataset:
    shuffle_buffer: [1000, 10000]
  streaming:
    shuffle_algo: [py1e, py1s]
