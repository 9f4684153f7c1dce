BIN := $(CURDIR)/bin
APISERVER := integration/apiserver
CONTROLPLANE := integration/controlplane
KUBE_APISERVER := integration/kube-apiserver

# The integration tests, but for those that need the machine to themselves.
SUBJECTS := $(addprefix ./integration/,faults connection client watches leases storage resources)

# The race detector needs a C compiler. Without one, the tests run without it.
RACE ?= $(if $(filter 1,$(shell go env CGO_ENABLED)),-race)
SOAK ?= 2m
SEEDS ?= 20
FUZZ ?= 20s
COMPAT ?= debian 3.5.21 3.5.36 3.6.17
KUBERNETES_COMPAT ?= v0.35.0 v0.36.0 v0.37.2
LINT_VERSION := v2.15.0
LINT := $(BIN)/golangci-lint-$(LINT_VERSION)
APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f

.PHONY: help demo quick test lint bench bench-apiserver soak fuzz compat compat-etcd compat-kubernetes
.PHONY: test-defaults test-kubernetes kube-apiserver bench-kube-apiserver kube-apiserver-builds interop apicheck etcd-suite

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-21s %s\n", $$1, $$2 }' Makefile

demo: ## a storage layer's day, on embedded etcd
	go run ./examples/demo $(ARGS)

quick: ## the tests beside the library's packages, in seconds
	go test -short ./internal/... ./txn ./lease ./store/...

# The race detector makes etcd several times slower, so it gets the short tests, with
# shared revisions. All of them also run without it, on the default settings. Most
# integration tests wait for etcd's timers, so many run at once.
test: export GOGC := 400
test: ## all tests, with the race detector
	$(MAKE) -j 2 test-kubernetes test-defaults
	go test $(RACE) -short -p 2 -parallel 4 $(SUBJECTS) -shared
	go test -parallel 4 ./integration/deadlines

test-defaults:
	go test $(RACE) -short ./internal/... ./txn ./lease ./store/... ./integration/etcdtest
	go test -p 3 -parallel 8 ./bench/... ./examples/... $(SUBJECTS) ./integration ./internal/write ./internal/transact ./docs

test-kubernetes:
	cd $(CONTROLPLANE) && go test $(RACE) ./... ../apiserver/...

# With the tests' flags, so that the two share what is compiled.
lint: export GOFLAGS := $(shell go env GOFLAGS) $(RACE)
lint: $(LINT) ## gofmt, go mod tidy and golangci-lint
	@test -z "$$(gofmt -l .)" || { echo "not formatted:"; gofmt -l .; exit 1; }
	for module in . $(APISERVER) $(CONTROLPLANE); do go -C $$module mod tidy -diff || exit 1; done
	$(LINT) run
	cd $(CONTROLPLANE) && $(LINT) run ./... ../apiserver/...

$(LINT):
	GOBIN=$(BIN) go install -race=false github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv $(BIN)/golangci-lint $@

etcd-suite: ## etcd's own clientv3 tests on NewClient; CLIENT=etcd runs them on etcd's client
	.ci/etcd-suite $(ARGS)

bench: ## modrev-bench and the other benchmarks; results in out/bench
	go run ./bench/modrev-bench -out out/bench $(ARGS)
	go test ./bench -run '^$$' -bench . -benchtime 200ms

bench-apiserver: ## storage.Interface on modrev beside the stock one
	cd $(CONTROLPLANE) && go test . -run '^$$' -bench . -benchtime 1x

soak: ## deeper simulations, the comparisons with etcd's client on SEEDS fresh seeds, and the fault tests, each for SOAK
	go test ./internal/transact -run NoSequence -faults 4
	cd $(CONTROLPLANE) && go test $(RACE) . -run TestOwners -sequences 1000
	go test ./integration/client ./integration/watches -p 1 -timeout 0 -run TestRandom -parallel 4 -seed $$(date +%s) -seeds $(SEEDS)
	seed=$$(date +%s); for shared in false true; do \
		go test $(RACE) ./integration/faults -v -timeout 0 -run TestFaults -parallel 8 \
			-soak $(SOAK) -seed $$seed -shared=$$shared -failures $(CURDIR)/out/soak || exit 1; \
	done

fuzz: ## each fuzz target for FUZZ
	for package in ./internal/wire ./internal/conn ./internal/object ./store/mirror; do \
		for target in $$(go test $$package -list '^Fuzz' | grep '^Fuzz'); do \
			go test $$package -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZ) || exit 1; \
		done; \
	done

compat: compat-etcd compat-kubernetes ## the tests on older etcd, which it builds, and on each Kubernetes

compat-etcd: $(COMPAT:%=$(BIN)/etcd-%)
	for version in $(COMPAT); do \
		ETCDTEST_BINARY=$(BIN)/etcd-$$version go test $(SUBJECTS) ./integration/deadlines -count 1 -p 2 -parallel 8 || exit 1; \
	done

# Debian 12 has 3.4.23, which cannot be built as a Go module. This takes the program without installing it.
$(BIN)/etcd-debian:
	scratch=$$(mktemp -d) && trap 'rm -rf $$scratch' EXIT && cd $$scratch && \
		apt-get download etcd-server && dpkg -x etcd-server_*.deb . && install -D usr/bin/etcd $@

$(BIN)/etcd-%:
	scratch=$$(mktemp -d) && trap 'rm -rf $$scratch' EXIT && cd $$scratch && go mod init scratch && \
		go get go.etcd.io/etcd/server/v3@v$* && go build -mod=mod -o $@ go.etcd.io/etcd/server/v3

# On a copy of go.mod, as if a user's module had asked for that version.
compat-kubernetes:
	scratch=$$(mktemp -d) && trap 'rm -rf $$scratch' EXIT && cd $(APISERVER) && \
	for version in $(KUBERNETES_COMPAT); do \
		cp go.mod go.sum $$scratch && go get -modfile $$scratch/go.mod k8s.io/apiserver@$$version && \
		go test -modfile $$scratch/go.mod -mod=mod -count 1 ./... || exit 1; \
	done

KUBE_TEST := cd $(CONTROLPLANE) && go test . -tags kubeapiserver -count 1 -timeout 30m
BOTH_BUILDS := -stock $(BIN)/kube-apiserver-stock -modrev $(BIN)/kube-apiserver-modrev

kube-apiserver: kube-apiserver-builds $(LINT) ## build it on modrev, and drive it with the kubectl on PATH
	cd $(KUBE_APISERVER) && go mod tidy -diff && $(LINT) run
	$(KUBE_TEST) -v -run 'Kubectl|Interop' $(BOTH_BUILDS)

bench-kube-apiserver: kube-apiserver-builds ## that server beside the stock one
	$(KUBE_TEST) -run '^$$' -bench KubeAPIServer -benchtime 1x $(BOTH_BUILDS)

kube-apiserver-builds:
	go -C $(KUBE_APISERVER) build -o $(BIN)/kube-apiserver-modrev .
	go -C $(KUBE_APISERVER) build -o $(BIN)/kube-apiserver-stock k8s.io/kubernetes/cmd/kube-apiserver

interop: ## against the kube-apiserver on PATH
	@command -v kube-apiserver >/dev/null || { echo "make interop needs kube-apiserver on PATH"; exit 1; }
	$(KUBE_TEST) $(RACE) -v -run Interop

apicheck: ## fail on an unlisted break of the API since BASE=<commit>
	@test -n "$(BASE)" || { echo "usage: make apicheck BASE=<commit>"; exit 1; }
	GOBIN=$(BIN) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
	PATH="$(BIN):$$PATH" .ci/apicheck $(BASE) . $(APISERVER)
