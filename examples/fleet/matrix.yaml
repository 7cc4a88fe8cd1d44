# A GitHub Actions workflow. Its four jobs are the same, and share the builds out among themselves.
on: push
jobs:
  compile:
    strategy:
      matrix:
        machine: [1, 2, 3, 4]
    runs-on: ubuntu-latest
    env:
      ORTCACHE_REMOTE: s3://bucket/ortcache
      AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
      AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
    steps:
      - uses: actions/checkout@v4
      # The requirements name ortcache[remote] and the app's onnxruntime.
      - run: pip install -r requirements.txt
      - run: ortcache push models
