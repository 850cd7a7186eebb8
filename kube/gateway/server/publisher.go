package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/ports"
)

// batchPeriod is the least time between two publications. Every agent and every kube-proxy is sent each change to the Service.
const batchPeriod = 250 * time.Millisecond

// publisher keeps the gateway's Service and its slices. Each pass reads them afresh, so it also repairs them.
type publisher struct {
	settings Settings
	key      gateway.Fingerprint
	services coreclient.ServiceInterface
	slices   discoveryclient.EndpointSliceInterface
	ledger   *ledger
	owners   func() owners
	log      *slog.Logger
	wake     kube.Signal
	// confirmLead follows each read. A successor's later write then makes ours a conflict.
	confirmLead func(context.Context) error

	// service is as last read.
	service atomic.Pointer[v1.Service]

	passed broadcast
	mu     sync.Mutex
	// published is what the last good pass wrote, and failure the error of the last pass.
	published owners
	failure   error
}

func (p *publisher) run(ctx context.Context) {
	for kube.Sleep(ctx, batchPeriod) {
		select {
		case <-p.wake:
			_ = kube.Await(ctx, p.log, "the gateway's Service to be written", p.publish) // the only error is the end of ctx
		case <-ctx.Done():
		}
	}
}

// await returns once the Service and a slice have the node's port.
func (p *publisher) await(ctx context.Context, port int32, node string) error {
	var failure error
	if p.passed.await(ctx, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		failure = p.failure
		return p.published[port] == node
	}) {
		return nil
	}
	return cmp.Or(failure, ctx.Err())
}

// address is where the API server finds the kubelet ports. It is known after the first read.
func (p *publisher) address() netip.Addr {
	if p.settings.Address.IsValid() {
		return p.settings.Address
	}
	clusterIP, _ := netip.ParseAddr(p.service.Load().Spec.ClusterIP) // that of a headless Service is not valid
	return clusterIP
}

func (p *publisher) read(ctx context.Context) (*v1.Service, []discoveryv1.EndpointSlice, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	service, err := p.services.Get(ctx, gateway.Name, metav1.GetOptions{})
	if err != nil {
		return nil, nil, fmt.Errorf("%w; it is in deploy/kubernetes/gateway.yaml", err)
	}
	p.service.Store(service)
	if !p.address().IsValid() {
		return nil, nil, errors.New("it has no cluster IP, and VKUBELET_GATEWAY_ADDRESS is not set")
	}
	list, err := p.slices.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, nil, err
	}
	return service, list.Items, p.confirmLead(ctx)
}

// publish makes one pass. The Service comes last, since its Record tells the agents that all is ready.
func (p *publisher) publish(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	service, current, err := p.read(ctx)
	all := p.owners()
	if err == nil {
		err = p.writeSlices(ctx, current, wantedSlices(p.settings, all, true))
	}
	if err == nil {
		err = p.writeService(ctx, service, all)
	}
	p.mu.Lock()
	if p.failure = err; err == nil {
		p.published = all
	}
	p.mu.Unlock()
	p.passed.notify()
	return err
}

// withdraw has kube-proxy refuse connections at once, which would otherwise go to an address that is gone. It comes after run.
func (p *publisher) withdraw(ctx context.Context) {
	_, current, err := p.read(ctx)
	if err == nil {
		err = p.writeSlices(ctx, current, wantedSlices(p.settings, p.owners(), false))
	}
	if err != nil {
		p.log.Warn("cannot withdraw the endpoints of the gateway's Service", "error", err)
	}
}

func (p *publisher) writeSlices(ctx context.Context, current []discoveryv1.EndpointSlice, wanted []*discoveryv1.EndpointSlice) error {
	var writes errgroup.Group
	writes.Go(func() error { return p.ledger.repair(ctx) })
	keep := map[string]bool{p.ledger.name: true}
	for _, slice := range wanted {
		keep[slice.Name] = true
		writes.Go(func() error { return writeSlice(ctx, p.slices, sliceNamed(current, slice.Name), slice) })
	}
	for _, slice := range current {
		if isOwnSlice(&slice) && !keep[slice.Name] && slice.DeletionTimestamp == nil {
			writes.Go(func() error {
				return p.slices.Delete(ctx, slice.Name, *metav1.NewRVDeletionPrecondition(slice.ResourceVersion))
			})
		}
	}
	return writes.Wait()
}

func (p *publisher) writeService(ctx context.Context, current *v1.Service, all owners) error {
	record := gateway.Record{Pod: p.settings.Pod.Name, Node: p.settings.Pod.Node, LinkPort: p.settings.LinkPort, Key: p.key, Address: p.address()}
	next := current.DeepCopy()
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, gateway.RecordAnnotation, record.String())
	next.Spec.Ports = wantedPorts(current.Spec.Ports, p.settings.LinkPort, p.settings.KubeletPorts, all)
	if equality.Semantic.DeepEqual(current, next) {
		return nil
	}
	patch, err := kube.GuardedPatch(current, next, jsonpatch.CreateMergePatch)
	if err != nil {
		return err
	}
	_, err = p.services.Patch(ctx, gateway.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// wantedPorts keeps the node ports of a Service that has them, and the number that the operator gave the link.
func wantedPorts(current []v1.ServicePort, linkPort int32, kubeletPorts ports.Range, all owners) []v1.ServicePort {
	byName := map[string]v1.ServicePort{}
	for _, port := range current {
		byName[port.Name] = port
	}
	servicePort := func(name string, number int32) v1.ServicePort {
		return v1.ServicePort{Name: name, Protocol: v1.ProtocolTCP, Port: number, TargetPort: intstr.FromInt32(number), NodePort: byName[name].NodePort}
	}
	link, found := byName[linkPortName]
	if !found || link.Protocol != v1.ProtocolTCP || kubeletPorts.Contains(link.Port) {
		link = servicePort(linkPortName, linkPort)
	}
	wanted := []v1.ServicePort{link}
	for _, port := range slices.Sorted(maps.Keys(all)) {
		wanted = append(wanted, servicePort(kubeletPortName(port), port))
	}
	return wanted
}
