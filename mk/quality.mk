.PHONY: bench-quality

WORD_VECTORS := build/data/word-vectors
FASHION_MNIST := build/data/fashion-mnist

# DATA may also list folders of Parquet files. ARGS="--help" shows how to choose sizes and methods.
DATA ?= $(WORD_VECTORS) $(FASHION_MNIST)

bench-quality: $(BENCH_READY) $(filter $(WORD_VECTORS) $(FASHION_MNIST),$(DATA))
	$(BIN)/python -m benchmarks.quality $(DATA) $(ARGS)

# Each folder gets its name last, so that an interrupted download is started again. This one needs micromamba.
$(WORD_VECTORS):
	rm -rf $@.partial
	micromamba create --quiet --yes --prefix $(CURDIR)/$@.partial/package --channel conda-forge --override-channels \
		--no-deps spacy-model-en_core_web_lg=3.8.0
	find $@.partial/package -path '*/vocab/vectors' -exec cp {} $@.partial/vectors.npy ';'
	test -s $@.partial/vectors.npy
	rm -rf $@.partial/package
	mv $@.partial $@

# This one needs Debian's package lists, but not root.
$(FASHION_MNIST):
	rm -rf $@.partial
	mkdir -p $@.partial
	cd $@.partial && apt-get download dataset-fashion-mnist && dpkg -x *.deb .
	mv $@.partial/usr/share/datasets/fashion-mnist $@
	rm -rf $@.partial
