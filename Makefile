BIN := $(CURDIR)/bin
APISERVER := integration/apiserver
MODULES := . $(APISERVER)

# The race detector needs a C compiler. Without one, the tests run without it.
RACE ?= $(if $(filter 1,$(shell go env CGO_ENABLED)),-race)
SOAK ?= 2m
FUZZ ?= 20s
COMPAT ?= 3.5.36 3.6.17
LINT_VERSION := v2.15.0
LINT := $(BIN)/golangci-lint-$(LINT_VERSION)
APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f

.PHONY: help demo quick test lint bench bench-apiserver soak fuzz compat interop apicheck

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

demo: ## a storage layer's day, on embedded etcd
	go run ./examples/demo $(ARGS)

quick: ## the tests beside the library's packages, in seconds
	go test -short ./internal/... ./txn ./lease ./store/...

# The race detector makes etcd several times slower, so it gets the short tests.
# Then all of them run without it, and with shared revisions. Most integration tests
# wait for etcd's timers, so many run at once, but beside nothing else.
test: ## all tests, with the race detector
	go test $(RACE) -short ./internal/... ./txn ./lease ./store/... ./integration/etcdtest
	go test $(RACE) -short -parallel 8 ./integration
	go test ./txn ./internal/update ./bench/... ./examples/...
	go test -parallel 16 ./integration -shared
	cd $(APISERVER) && go test $(RACE) ./...

# With the tests' flags, so that the two share what is compiled.
lint: $(LINT) ## gofmt, go mod tidy and golangci-lint
	@test -z "$$(gofmt -l .)" || { echo "not formatted:"; gofmt -l .; exit 1; }
	for module in $(MODULES); do \
		(cd $$module && go mod tidy -diff && GOFLAGS="$$(go env GOFLAGS) $(RACE)" $(LINT) run) || exit 1; \
	done

$(LINT):
	GOBIN=$(BIN) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv $(BIN)/golangci-lint $@

bench: ## modrev-bench and the other benchmarks; results in out/bench
	go run ./bench/modrev-bench -out out/bench $(ARGS)
	go test ./bench -run '^$$' -bench . -benchtime 200ms

bench-apiserver: ## storage.Interface on modrev beside the stock one
	cd $(APISERVER) && go test . -run '^$$' -bench . -benchtime 1x

soak: ## the fault tests with fresh seeds, each for SOAK
	seed=$$(date +%s); for shared in false true; do \
		go test $(RACE) ./integration -v -timeout 0 -run TestFaults -parallel 8 \
			-soak $(SOAK) -seed $$seed -shared=$$shared -failures $(CURDIR)/out/soak || exit 1; \
	done

fuzz: ## each fuzz target for FUZZ
	for package in ./internal/read ./internal/cluster ./store/mirror; do \
		for target in $$(go test $$package -list '^Fuzz' | grep '^Fuzz'); do \
			go test $$package -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZ) || exit 1; \
		done; \
	done

compat: $(COMPAT:%=$(BIN)/etcd-%) ## the integration tests on older etcd, which it builds
	for version in $(COMPAT); do \
		ETCDTEST_BINARY=$(BIN)/etcd-$$version go test ./integration -count 1 -parallel 16 || exit 1; \
	done

$(BIN)/etcd-%:
	scratch=$$(mktemp -d) && trap 'rm -rf $$scratch' EXIT && cd $$scratch && go mod init scratch && \
		go get go.etcd.io/etcd/server/v3@v$* && go build -mod=mod -o $@ go.etcd.io/etcd/server/v3

interop: ## against the kube-apiserver on PATH
	@command -v kube-apiserver >/dev/null || { echo "make interop needs kube-apiserver on PATH"; exit 1; }
	cd $(APISERVER) && go test $(RACE) -tags interop -count 1 -v -run Interop .

apicheck: ## fail on an incompatible API change since BASE=<commit>
	@test -n "$(BASE)" || { echo "usage: make apicheck BASE=<commit>"; exit 1; }
	GOBIN=$(BIN) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
	PATH="$(BIN):$$PATH" .ci/apicheck $(BASE) $(MODULES)
