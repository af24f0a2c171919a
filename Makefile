PYTHON ?= python3
# axolotl needs this release. If the machine lacks it, micromamba installs it.
PYTHON_3_12 ?= $(if $(shell python3.12 --version 2>/dev/null),$(shell command -v python3.12),bin/python-3.12/bin/python)
GOLANGCI_LINT_VERSION := 2.12.2

# Optional inputs of `make bench`; docs/benchmarks.md says where to get them.
REFERENCE ?=
CASES ?=
LENGTHS ?=
SHAPES ?=

VENV := .venv/bin
# Installs into the environment $(1). PIP can name a faster stand-in, such as "uv pip".
install = VIRTUAL_ENV=$(1) $(or $(PIP),$(1)/bin/pip) install --quiet
export LOCKSTEP_BINARY := $(CURDIR)/bin/lockstep
# A shared cache hands back other clones' paths, and loses the nolint comments of deleted ones.
export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/lint-cache

.PHONY: build demo demo-loader demo-rl dist docs test test-manual test-models models-table test-oldest test-sharded test-gpu test-vllm test-frameworks test-axolotl test-verl test-cluster test-slurm test-ray cluster-tests lint bench bench-vllm bench-axolotl bench-verl clean

build:
	CGO_ENABLED=0 go build -trimpath -o bin/lockstep ./cmd/lockstep

demo: build .venv/.demo
	$(VENV)/python examples/compare.py $(ARGS)

demo-loader: build .venv/.demo
	PYTHON_EXEC=$(VENV)/python bin/lockstep run --nproc-per-node 2 examples/train.py $(ARGS)

demo-rl: build .venv/.demo
	cd examples/rl && PYTHON_EXEC=$(CURDIR)/$(VENV)/python $(LOCKSTEP_BINARY) run -f job.yaml $(ARGS)

dist: $(addprefix dist-,linux-amd64 linux-arm64 darwin-amd64 darwin-arm64)

dist-%: export GOOS = $(word 1,$(subst -, ,$*))
dist-%: export GOARCH = $(word 2,$(subst -, ,$*))
dist-%: | $(VENV)/pip
	CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags='-s -w' -o dist/lockstep-$* ./cmd/lockstep
	$(VENV)/pip wheel --quiet --no-deps --wheel-dir dist .

# Builds the manual as a site in build/docs. A warning, such as a broken link, fails the build.
docs: .venv/.docs
	rm -rf build/docs
	$(VENV)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/docs

# The tests that run the manual's pages and the examples.
MANUAL_TESTS := $(patsubst %,python/tests/test_%.py,docs examples site tutorials)

test: build .venv/.dev
	GORACE=atexit_sleep_ms=0 go test -race -vet=off ./... # make lint vets
	$(VENV)/pytest --numprocesses 2 --dist loadfile $(addprefix --ignore=,$(MANUAL_TESTS))

test-manual: build .venv/.dev
	$(VENV)/pytest --numprocesses 2 --dist loadfile $(MANUAL_TESTS)

# Slower tests of many families of models, among them every causal model in transformers.
test-models models-table: export PYTHONPATH := $(CURDIR)/python/tests
test-models: build .venv/.dev
	$(VENV)/pytest --numprocesses 2 python/model_tests

# Writes the table in docs/supported-models.md, which test-models compares with its results.
models-table: build .venv/.dev
	$(VENV)/python python/model_tests/models_table.py

# The tests of what depends on the release of torch, transformers or their like.
MODEL_TESTS := $(patsubst %,python/tests/test_%.py,attention collator columns cost images isolation lightning \
	memory models models_on_ranks pack_model pack_model_on_ranks resume shared_prefixes too_long trainer \
	trainer_inputs trainer_losses)

# On the oldest releases that pyproject.toml admits, and then with the transformers that axolotl pins,
# which that torch cannot compile.
test-oldest: build .venv-oldest/.installed
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile $(MODEL_TESTS)
	PYTHONPATH=.venv-oldest/transformers-5 .venv-oldest/bin/pytest --numprocesses 2 --dist loadfile \
		-k 'not compile' $(filter %models.py %model.py %trainer.py %inputs.py,$(MODEL_TESTS))

# Compares SFT and DPO with plain TRL under FSDP, DeepSpeed and Liger, on two CPU ranks.
test-sharded: export PYTHONPATH := $(CURDIR)/python/tests
test-sharded: export DS_BUILD_OPS := 0
test-sharded: build .venv/.sharded
	$(VENV)/pytest python/sharded_tests python/tests/test_weightsync_zero.py

# Needs bin/lockstep and a Python with torch and transformers, but no Go, pip or network.
test-gpu: export PYTHONPATH := $(CURDIR)/python:$(CURDIR)/python/tests
test-gpu:
	$(PYTHON) -m unittest discover --start-directory python/gpu_tests
	$(PYTHON) python/gpu_tests/speed.py
	$(PYTHON) python/gpu_tests/offload_speed.py

# Needs root. ALL=1 adds the slow tests, each of which starts a server of its own.
test-vllm bench-vllm: export PYTHONPATH := $(CURDIR)/python/tests:$(CURDIR)/testbed/vllm
test-vllm: build .venv/.dev .venv-vllm/.installed
	testbed/vllm/isolated $(VENV)/pytest python/vllm_tests $(if $(ALL),,-m 'not slow')

bench-vllm: build .venv/.dev .venv-vllm/.installed
	testbed/vllm/isolated $(VENV)/python bench/vllm_sync.py $(MODEL)

# Needs root. Compares each framework's real release with and without Lockstep's plug-in.
test-frameworks: test-axolotl test-verl

test-axolotl: export PYTHONPATH := $(CURDIR)/python/tests:$(CURDIR)/python/framework_tests
test-axolotl: build .venv-axolotl/.installed
	testbed/isolated .venv-axolotl/bin/pytest python/framework_tests/test_axolotl.py

bench-axolotl: build .venv-axolotl/.installed
	testbed/isolated .venv-axolotl/bin/python bench/axolotl_sft.py $(SHAPES) $(ARGS)

test-verl bench-verl: export PYTHONPATH := $(CURDIR)/python/tests:$(CURDIR)/testbed/verl
test-verl: build .venv-verl/.installed
	testbed/isolated .venv-verl/bin/pytest python/framework_tests/test_verl.py

bench-verl: build .venv-verl/.installed
	testbed/isolated .venv-verl/bin/python bench/verl_passes.py $(ARGS)

# Needs root. docs/testbed.md describes the clusters.
test-cluster: test-ray test-slurm

test-slurm: cluster-tests
	testbed/run slurm -- sh -c '$(call on-cluster,slurm)'

test-ray: cluster-tests
	testbed/run --token ray -- sh -c '$(call on-cluster,ray)'

cluster-tests: build .venv/.dev
	testbed/install
	CGO_ENABLED=0 go test -c -trimpath -o bin/ ./cmd/lockstep/internal/cli ./cluster/ray ./cluster/slurm

# The engine's tests come last, since they kill nodes.
on-cluster = $(VENV)/pytest python/tests/test_run_cluster.py && \
	(cd cmd/lockstep/internal/cli && $(CURDIR)/bin/cli.test -test.run Cluster) && \
	cd cluster/$(1) && ../../bin/$(1).test -test.timeout 15m

lint: bin/golangci-lint .venv/.dev
	bin/golangci-lint run
	go mod tidy -diff
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy

bench: build .venv/.bench
	$(VENV)/python bench/pack_quality.py $(if $(REFERENCE),--reference $(REFERENCE)) $(if $(CASES),--cases $(CASES))
	$(VENV)/python bench/stream_quality.py $(if $(CASES),--cases $(CASES))
	$(VENV)/python bench/pack_speed.py $(if $(REFERENCE),--reference $(REFERENCE)) $(if $(CASES),--cases $(CASES))
	$(VENV)/python bench/train_time.py $(if $(REFERENCE),--reference $(REFERENCE)) $(if $(LENGTHS),--lengths $(LENGTHS))
	for name in balance pack_model lengths launch watch spread segments regrouping streams schedule reshard weight_sync offload offload_experts offload_plan offload_training offload_kills; do $(VENV)/python bench/$$name.py || exit; done

clean:
	rm -rf .venv .venv-axolotl .venv-oldest .venv-ray .venv-verl .venv-vllm bin build dist python/lockstep/bin

$(VENV)/pip:
	$(PYTHON) -m venv .venv

# .venv/.NAME records that the package is installed with its extra NAME.
.venv/.%: pyproject.toml | $(VENV)/pip
	$(call install,.venv) --editable '.[$*]'
	touch $@

.venv-oldest/.installed: pyproject.toml python/oldest.txt
	$(PYTHON) -m venv .venv-oldest
	$(call install,.venv-oldest) --requirement python/oldest.txt --editable '.[trainer]'
	$(call install,.venv-oldest) --upgrade --target .venv-oldest/transformers-5 'transformers==5.16.*'
	touch $@

.venv-verl/.installed: pyproject.toml testbed/verl/packages.txt | $(PYTHON_3_12)
	$(PYTHON_3_12) -m venv .venv-verl
	$(call install,.venv-verl) --requirement testbed/verl/packages.txt --editable .
	touch $@

.venv-vllm/.installed: testbed/vllm/packages.txt
	PYTHON=$(PYTHON) testbed/vllm/install
	touch $@

.venv-axolotl/.installed: pyproject.toml | $(PYTHON_3_12)
	$(PYTHON_3_12) -m venv .venv-axolotl
	$(call install,.venv-axolotl) axolotl==0.21.0 pytest --editable .
	touch $@

bin/python-3.12/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/bin/python-3.12 --channel conda-forge python=3.12

# conda-forge's build saves minutes of compiling.
bin/golangci-lint: Makefile
ifneq ($(shell command -v micromamba),)
	micromamba create --quiet --yes --prefix $(CURDIR)/bin/conda --channel conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION)
	cp bin/conda/bin/golangci-lint $@
else
	GOBIN=$(CURDIR)/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)
	touch $@
endif
