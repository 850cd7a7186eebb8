package server

import (
	"context"
	"maps"
	"net/netip"

	"golang.org/x/sync/semaphore"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
)

// Each holds the ledger of a ports.Pool.
const (
	kubeletLedgerAnnotation = "virtual-kubelet.io/gateway-kubelet-ports"
	podLedgerAnnotation     = "virtual-kubelet.io/gateway-pod-ports"
)

// ledger keeps the pools' ledgers in a slice with no endpoints. Only the gateway
// may write there, and unlike the Service, it is not watched by every agent.
type ledger struct {
	client      discoveryclient.EndpointSliceInterface
	name        string
	confirmLead func(context.Context) error
	// writing guards wanted.
	writing *semaphore.Weighted
	wanted  *discoveryv1.EndpointSlice
}

func newLedger(client discoveryclient.EndpointSliceInterface, family netip.Addr, confirmLead func(context.Context) error) *ledger {
	wanted := newSlice("ledger", family)
	wanted.Annotations = map[string]string{}
	return &ledger{client: client, name: wanted.Name, confirmLead: confirmLead, writing: semaphore.NewWeighted(1), wanted: wanted}
}

// restore returns the annotations that the last gateway left. It comes before any write.
func (l *ledger) restore(published []discoveryv1.EndpointSlice) map[string]string {
	if slice := sliceNamed(published, l.name); slice != nil && isOwnSlice(slice) {
		for _, key := range []string{kubeletLedgerAnnotation, podLedgerAnnotation} {
			l.wanted.Annotations[key] = slice.Annotations[key]
		}
	}
	return maps.Clone(l.wanted.Annotations)
}

// saver returns a ports.Options.Save.
func (l *ledger) saver(annotation string) func(context.Context, string) error {
	return func(ctx context.Context, text string) error {
		return l.write(ctx, func() { l.wanted.Annotations[annotation] = text })
	}
}

// repair writes the slice again if someone has changed or deleted it.
func (l *ledger) repair(ctx context.Context) error { return l.write(ctx, func() {}) }

func (l *ledger) write(ctx context.Context, change func()) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if err := l.writing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.writing.Release(1)
	change()
	current, err := l.client.Get(ctx, l.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		current = nil
	} else if err != nil {
		return err
	}
	if err := l.confirmLead(ctx); err != nil {
		return err
	}
	return writeSlice(ctx, l.client, current, l.wanted.DeepCopy())
}
