VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
GOLANGCI_LINT ?= golangci-lint
# On Linux the race detector needs cgo, and so a C compiler.
RACE ?= $(if $(filter linux-0,$(shell go env GOOS)-$(shell go env CGO_ENABLED)),,-race)
# The e2e tests mostly wait, so far more of them run at once than there are cores.
E2E_PARALLEL ?= 24
# Extra flags for the e2e tests, such as E2E_FLAGS='-v -run Logs'.
E2E_FLAGS ?=

.PHONY: build demo test test-unit test-e2e lint clean

build:
	CGO_ENABLED=0 go build -ldflags '-X main.version=$(VERSION)' -o vkubelet .

demo: build
	CGO_ENABLED=0 go build -C e2e -o ../bin/demo ./demo
	@exec bin/demo -vkubelet ./vkubelet -tools e2e/tools $(if $(filter-out 0,$(ONCE)),-once)

test:
	@$(MAKE) --no-print-directory test-unit
	@$(MAKE) --no-print-directory test-e2e

test-unit:
	$(if $(RACE),,@echo 'WARNING: cgo is off or there is no C compiler: the unit tests run WITHOUT the race detector.' >&2)
	go test $(RACE) ./...

# With no package named, go test prints as it goes: the first run shows its installs.
test-e2e: build
	cd e2e && CGO_ENABLED=0 go test -count=1 -timeout 15m -parallel $(E2E_PARALLEL) $(E2E_FLAGS)

lint: export CGO_ENABLED=0
lint:
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "gofmt would change:" $$files >&2; exit 1; }
	go vet ./...
	GOOS=darwin go vet ./...
	go vet -C e2e ./...
	$(GOLANGCI_LINT) run ./...
	cd e2e && $(GOLANGCI_LINT) run ./...

clean:
	rm -rf vkubelet bin dist
