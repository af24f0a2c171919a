PYTHON ?= python3
GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

# Optional inputs of `make bench`; docs/benchmarks.md says where to get them.
REFERENCE ?=
CASES ?=

VENV := .venv/bin
export LOCKSTEP_BINARY := $(CURDIR)/bin/lockstep

.PHONY: build demo demo-rl dist test test-cluster lint bench clean

build:
	CGO_ENABLED=0 go build -trimpath -o bin/lockstep ./cmd/lockstep

demo: build .venv/.demo
	PYTHON_EXEC=$(VENV)/python bin/lockstep run --nproc-per-node 2 examples/train.py $(ARGS)

demo-rl: build .venv/.demo
	cd examples/rl && PYTHON_EXEC=$(CURDIR)/$(VENV)/python $(LOCKSTEP_BINARY) run -f job.yaml $(ARGS)

dist: $(addprefix dist-,linux-amd64 linux-arm64 darwin-amd64 darwin-arm64)

dist-%: export GOOS = $(word 1,$(subst -, ,$*))
dist-%: export GOARCH = $(word 2,$(subst -, ,$*))
dist-%: | $(VENV)/pip
	CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags='-s -w' -o dist/lockstep-$* ./cmd/lockstep
	$(VENV)/pip wheel --quiet --no-deps --wheel-dir dist .

test: build .venv/.dev
	go test -race ./...
	$(VENV)/pytest --numprocesses 2 --dist loadfile

# Needs root. docs/testbed.md describes the clusters.
test-cluster: build .venv/.dev
	cluster/testbed/install
	CGO_ENABLED=0 go test -c -o bin/ ./internal/cli ./cluster/ray ./cluster/slurm
	cluster/testbed/run slurm -- sh -c '$(call on-cluster,slurm)'
	cluster/testbed/run --token ray -- sh -c '$(call on-cluster,ray)'

# The engine's tests come last, since they kill nodes.
on-cluster = $(VENV)/pytest python/tests/test_run_cluster.py && \
	(cd internal/cli && ../../bin/cli.test -test.run Cluster) && \
	cd cluster/$(1) && ../../bin/$(1).test -test.timeout 15m

lint: bin/golangci-lint .venv/.dev
	bin/golangci-lint run
	go mod tidy -diff
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy

bench: build .venv/.bench
	$(VENV)/python bench/pack_quality.py $(if $(REFERENCE),--reference $(REFERENCE)) $(if $(CASES),--cases $(CASES))
	$(VENV)/python bench/pack_speed.py $(if $(REFERENCE),--reference $(REFERENCE)) $(if $(CASES),--cases $(CASES))
	$(VENV)/python bench/train_time.py $(if $(REFERENCE),--reference $(REFERENCE))
	for name in balance lengths launch schedule weight_sync offload offload_plan; do $(VENV)/python bench/$$name.py || exit; done

clean:
	rm -rf .venv .venv-ray bin dist python/lockstep/bin

$(VENV)/pip:
	$(PYTHON) -m venv .venv

# .venv/.NAME records that the package is installed with its extra NAME.
.venv/.%: pyproject.toml | $(VENV)/pip
	$(VENV)/pip install --quiet --editable '.[$*]'
	touch $@

bin/golangci-lint: Makefile
	GOBIN=$(CURDIR)/bin go install $(GOLANGCI_LINT)
	touch $@
