VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
# Pinned, and installed outside the checkout on first use.
GOLANGCI_LINT ?= "$$('$(CURDIR)/.ci/tool' golangci-lint)"
GORELEASER ?= "$$(.ci/tool goreleaser)"
ACTIONLINT ?= "$$(.ci/tool actionlint)"
GOVULNCHECK ?= "$$('$(CURDIR)/.ci/tool' govulncheck)"
PREFIX ?= /usr/local
# On Linux the race detector needs cgo, and so a C compiler.
RACE ?= $(if $(filter linux-0,$(shell go env GOOS)-$(shell go env CGO_ENABLED)),,-race)
# The e2e tests mostly wait, so far more of them run at once than there are cores.
E2E_PARALLEL ?= 24
# Containers cost more, and a starved API server takes a node's events slowly.
CONTAINER_PARALLEL ?= 8
# Extra flags for the e2e tests, such as E2E_FLAGS='-v -run Logs'.
E2E_FLAGS ?=
# The provider of the demo and the soak: process, or container, which needs root on Linux. So does slurm, for the demo.
# Empty soaks both at once, beside one control plane. Conformance takes container, its default, cluster or slurm.
PROVIDER ?= process
# How many faults the soak causes, and its seed; 0 picks one.
FAULTS ?= 500
SEED ?= 0
# The conformance tests to run: node or network. By default both for container with no FOCUS, and else node.
PART ?=
# A regular expression on the names of that part's tests to run.
FOCUS ?=
# Their OCI runtime: crun or runc.
RUNTIME ?= crun
# Extra flags for their runner, such as CONFORMANCE_FLAGS='-procs 8'. With PART=network, -stock tests kubelets instead.
CONFORMANCE_FLAGS ?=
# The benchmark's suites: any of container, mock, scale, flat, gateway and slurm.
SUITE ?= container,mock,gateway,slurm
# Extra flags for it, such as BENCH_FLAGS='-hold 10m'.
BENCH_FLAGS ?=

# How long each fuzz target runs, and the folders whose targets do; all by default.
FUZZTIME ?= 10s
FUZZ ?=

# `make lint` vets; doing it again for each kind of test build would take minutes.
E2E_TEST = CGO_ENABLED=0 go test -vet=off -count=1 -timeout 15m -parallel $(E2E_PARALLEL)

.PHONY: build build-race install dist demo test test-unit test-e2e test-container test-container-short test-slurm test-slurm-short test-hosts test-gateway test-gateway-short test-kubeadm test-upstream test-upgrade test-soak soak test-kubelet test-monitoring test-vm fuzz conformance bench bench-chart lint vet golangci-lint lint-release vulncheck clean

# The tag leaves out a Markdown renderer, which would cost each process memory.
build:
	CGO_ENABLED=0 go build -tags urfave_cli_no_docs -ldflags '-X main.version=$(VERSION)' -o vkubelet .

# The same with the race detector, where there is a C compiler.
build-race:
	$(if $(RACE),,CGO_ENABLED=0) go build $(RACE) -tags urfave_cli_no_docs -ldflags '-X main.version=$(VERSION)' -o bin/vkubelet-race .

# Under sudo, Go is often not on PATH: what `make build` made is then installed.
install: $(if $(shell command -v go),build)
	@test -x vkubelet || { echo 'Go is not on PATH: run make build first.' >&2; exit 1; }
	@PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' deploy/package/install.sh

# A snapshot of the release's files, in dist/.
dist:
	$(GORELEASER) release --snapshot --clean

demo: build
	CGO_ENABLED=0 go build -C e2e -o ../bin/ ./demo ./demo/web
	@exec bin/demo -provider '$(PROVIDER)' -vkubelet ./vkubelet -web bin/web -tools e2e/tools $(if $(filter-out 0,$(ONCE)),-once)

test:
	@$(MAKE) --no-print-directory test-unit
	@$(MAKE) --no-print-directory test-e2e
	@$(MAKE) --no-print-directory test-container-short
	@$(MAKE) --no-print-directory test-slurm-short
	@$(MAKE) --no-print-directory test-hosts
	@$(MAKE) --no-print-directory test-gateway-short
	@$(MAKE) --no-print-directory test-kubeadm
	@$(MAKE) --no-print-directory test-upstream
	@$(MAKE) --no-print-directory test-upgrade
	@$(MAKE) --no-print-directory test-soak

test-unit:
	$(if $(RACE),,@echo 'WARNING: cgo is off or there is no C compiler: the unit tests run WITHOUT the race detector.' >&2)
	CGO_ENABLED=0 go build -C e2e -o ../bin/ ./tools/withruntimes
	bin/withruntimes go test -vet=off $(RACE) ./...

# With no package named, go test prints as it goes: the first run shows its installs.
test-e2e: build
	cd e2e && $(E2E_TEST) $(E2E_FLAGS)

# Without root on Linux these warn and pass, unless E2E_REQUIRE_CONTAINERS is set.
test-container-short: SHORT = -short
test-container test-container-short: build
	cd e2e/container && $(E2E_TEST) $(SHORT) -parallel $(CONTAINER_PARALLEL) $(E2E_FLAGS)
	cd e2e/container/contract && $(E2E_TEST) -failfast

# The slurm provider, as an ordinary user of a real Slurm and Apptainer. It needs root likewise.
test-slurm: build
	cd e2e/slurm && $(E2E_TEST) -timeout 30m -parallel $(CONTAINER_PARALLEL) $(E2E_FLAGS)
	cd e2e/slurm/contract && $(E2E_TEST) -failfast

test-slurm-short: build
	cd e2e/slurm && $(E2E_TEST) -run '^Test(Notebooks|WorkflowStep)' $(E2E_FLAGS)

# Several container nodes with kube-proxy, for the Routes and LoadBalancer gates. It needs root likewise.
test-hosts: build
	cd e2e/hosts && $(E2E_TEST) $(E2E_FLAGS)

# The gateway, with nodes behind NAT, a remote cluster, kube-proxy and CoreDNS. It needs root likewise.
# The second run has the gateway on a real kubelet, whose port-forward differs.
test-gateway: build
	cd e2e/gateway && $(E2E_TEST) -timeout 30m -parallel $(CONTAINER_PARALLEL) $(E2E_FLAGS)
	cd e2e/gateway && $(E2E_TEST) -stock -run 'KubectlWorks|PortForward|Rollout|Stalled|RestartsCost' $(E2E_FLAGS)
	cd e2e/gateway/slurm && $(E2E_TEST) $(E2E_FLAGS)

test-gateway-short: build
	cd e2e/gateway && $(E2E_TEST) -short $(E2E_FLAGS)

# A cluster with no kubelet: kubeadm's control plane as static pods, on imported images. It needs root likewise.
test-kubeadm: build
	cd e2e/kubeadm && $(E2E_TEST) $(E2E_FLAGS)

# The adapter for virtual-kubelet providers, with that project's own suite. The last part needs root likewise.
test-upstream: export CGO_ENABLED=0
test-upstream:
	go test -C provider/upstream -vet=off ./...
	go build -C e2e/upstream -o ../../bin/ ./shellagent
	cd e2e/upstream && E2E_VKUBELET='$(CURDIR)/bin/shellagent' $(E2E_TEST) -parallel $(CONTAINER_PARALLEL) $(E2E_FLAGS)

# Today's binary adopts the pods of each release, which is built from the git history. Without root, on process only.
test-upgrade: build
	cd e2e/upgrade && $(E2E_TEST) $(E2E_FLAGS)

# Every kind of fault, on both providers, under the race detector; without root, what needs none.
test-soak: build-race
	cd e2e/soak && E2E_VKUBELET='$(CURDIR)/bin/vkubelet-race' $(E2E_TEST) $(E2E_FLAGS)

soak: build
	cd e2e/soak && $(E2E_TEST) -timeout 0 -run Soak -provider '$(PROVIDER)' -faults '$(FAULTS)' -seed '$(SEED)' $(E2E_FLAGS)

# The cluster provider, with a real kubelet as the remote node. It needs root likewise.
test-kubelet: build
	cd e2e/kubelet && $(E2E_TEST) $(E2E_FLAGS)

# The alert rules and the dashboard against a real Prometheus, and a real metrics-server.
# The second run compares a container node's metrics with a real kubelet's. It needs root likewise.
test-monitoring: build
	cd e2e/monitoring && $(E2E_TEST) $(E2E_FLAGS)
	cd e2e/monitoring/mixin && $(E2E_TEST) $(E2E_FLAGS)
	cd e2e/gateway && $(E2E_TEST) -short -metrics-server -run KubectlTop $(E2E_FLAGS)

# The Debian package under QEMU. The first run needs root, to make the VM's image.
test-vm:
	DIST_QUICK=1 $(GORELEASER) release --snapshot --clean --skip=archive
	cd e2e/vm && CGO_ENABLED=0 go test -vet=off -count=1 -timeout 60m -v -deb=../../dist/vkubelet_linux_amd64.deb $(E2E_FLAGS)

# Each target in turn. A failing input is kept in its package's testdata, where `make test` runs it.
fuzz:
	@FUZZTIME='$(FUZZTIME)' .ci/fuzz $(FUZZ)

# Kubernetes' own node and network tests. Their first build takes about ten minutes on two cores.
conformance: PROVIDER = container
conformance: export CGO_ENABLED=0
conformance: export FOCUS := $(value FOCUS)
conformance: build
	go build -C e2e -o ../bin/conformance/run ./conformance
	@bin/conformance/run -provider '$(PROVIDER)' -runtime '$(RUNTIME)' -part '$(PART)' -focus "$$FOCUS" $(CONFORMANCE_FLAGS) -check
	go build -C e2e/conformance/suite -o ../../../bin/conformance/ tool
	go test -C e2e/conformance/suite -vet=off -c -o ../../../bin/conformance/suite.test .
	@exec bin/conformance/run -provider '$(PROVIDER)' -runtime '$(RUNTIME)' -part '$(PART)' -focus "$$FOCUS" $(CONFORMANCE_FLAGS)

# Its first run builds kwok and the upstream virtual-kubelet, which takes minutes.
bench: export CGO_ENABLED=0
bench: build
	go build -C e2e -o ../bin/ ./bench
	@exec bin/bench -suite '$(SUITE)' $(BENCH_FLAGS)

# Draws the last results of the container suite.
bench-chart:
	CGO_ENABLED=0 go build -C e2e -o ../bin/ ./bench
	bin/bench -chart docs/performance.svg $(BENCH_FLAGS)

lint: vet golangci-lint

# For macOS, only the packages with system calls of their own: all of it takes minutes, and `make dist` builds it.
vet: export CGO_ENABLED=0
vet:
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "gofmt would change:" $$files >&2; exit 1; }
	go vet ./...
	GOOS=darwin go build -gcflags='all=-N -l -dwarf=false' ./provider/supervisor/keeper/... ./agent/statedir
	go vet -C e2e ./...
	go vet -C provider/upstream ./...
	go vet -C e2e/upstream ./...

golangci-lint: export CGO_ENABLED=0
# The linter's cache holds absolute paths, so one shared with another checkout reports on that one's files.
golangci-lint: export GOLANGCI_LINT_CACHE = $(CURDIR)/bin/lint-cache
# One run in a workspace, as a run for each module would analyse client-go each time. There, an old
# genproto that nothing uses would claim the packages of its successors, so an empty module replaces it.
golangci-lint: MODULES = . ./e2e ./provider/upstream ./e2e/upstream
golangci-lint: WORKSPACE = $(CURDIR)/bin/lint-workspace
golangci-lint:
	@mkdir -p '$(WORKSPACE)/empty' && echo 'module google.golang.org/genproto' >'$(WORKSPACE)/empty/go.mod'
	@cd '$(WORKSPACE)' && rm -f go.work && go work init $(addprefix ../../,$(MODULES)) && go work edit -replace google.golang.org/genproto=./empty
	GOWORK='$(WORKSPACE)/go.work' $(GOLANGCI_LINT) run $(addsuffix /...,$(MODULES))

lint-release:
	$(GORELEASER) check
	$(ACTIONLINT)

# It needs Go's vulnerability database, and so the internet.
vulncheck: export CGO_ENABLED=0
vulncheck:
	$(GOVULNCHECK) ./...
	cd provider/upstream && $(GOVULNCHECK) ./...

clean:
	rm -rf vkubelet bin dist
