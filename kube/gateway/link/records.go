package link

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
)

var errNotInstalled = errors.New("the gateway is not installed")

// records follows the Record on the gateway's Service.
type records struct {
	settings Settings

	mu sync.Mutex
	// last is the last good Record. It outlives damage to the Service, which then ends no link.
	last gateway.Record
	// outdated is closed when another replaces it.
	outdated chan struct{}
	// err says why the Service has no Record now.
	err error
}

func newRecords(settings Settings) *records {
	_, err := settings.recordOf(nil)
	return &records{settings: settings, outdated: make(chan struct{}), err: err}
}

func (r *records) current() (gateway.Record, <-chan struct{}, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.last, r.outdated, r.err
}

func (r *records) serviceChanged(before, after *v1.Service) {
	if service := cmp.Or(after, before); service.Name != gateway.Name || service.Namespace != r.settings.Namespace {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var record gateway.Record
	if record, r.err = r.settings.recordOf(after); r.err == nil && record != r.last {
		close(r.outdated)
		r.last, r.outdated = record, make(chan struct{})
	}
}

// recordOf takes nil for a Service that does not exist.
func (s Settings) recordOf(service *v1.Service) (gateway.Record, error) {
	if service == nil {
		return gateway.Record{}, fmt.Errorf("%w, as there is no Service %s/%s: %w",
			errNotInstalled, s.Namespace, gateway.Name, provider.Fix("apply deploy/kubernetes/gateway.yaml"))
	}
	record, err := gateway.RecordOf(service)
	if err != nil {
		err = fmt.Errorf("%w: %w", err, s.checkPods())
	}
	return record, err
}
