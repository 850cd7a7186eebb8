package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// linkTimeout lets a connection outlast a restart of the gateway.
	linkTimeout = 5 * time.Second
	// exportDialTimeout is for the gateway's checks, and its connection to the Service.
	exportDialTimeout = 15 * time.Second
	// refusalPeriod is the least time between two of a pod's events about failed connections.
	refusalPeriod = time.Minute

	reasonExportFailed = "GatewayConnectionFailed"
)

// Exports implements provider.Exports. Feed ServiceChanged from a watch.
type Exports struct {
	group    *Group
	observer provider.Observer

	mu       sync.Mutex
	services map[types.NamespacedName]export
	// warned has the UIDs of the pods that had an event within the refusalPeriod.
	warned *cache.Expiring
}

// NewExports returns the way from the pods of a Group's Nodes to the exported Services.
func NewExports(group *Group, observer provider.Observer) *Exports {
	return &Exports{group: group, observer: observer, services: map[types.NamespacedName]export{}, warned: cache.NewExpiring()}
}

// export is a Service that pods may reach, or the zero value.
type export struct {
	scope   gateway.Scope
	service *v1.Service
}

func (e export) admits(namespace string) bool {
	return e.service != nil && e.scope.Admits(e.service.Namespace, namespace)
}

// exportOf takes nil for a Service that has been deleted.
func exportOf(whole *v1.Service) export {
	if whole == nil || whole.Spec.ClusterIP == "" || whole.Spec.ClusterIP == v1.ClusterIPNone {
		return export{}
	}
	scope, _ := gateway.ParseScope(whole.Labels[gateway.ExportLabel]) // the gateway reports a wrong value
	if scope == gateway.NotExported {
		return export{}
	}
	ports := slices.DeleteFunc(slices.Clone(whole.Spec.Ports), func(port v1.ServicePort) bool { return port.Protocol != v1.ProtocolTCP })
	if len(ports) == 0 {
		return export{}
	}
	return export{scope, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: whole.Namespace, Name: whole.Name, UID: whole.UID},
		Spec:       v1.ServiceSpec{ClusterIP: whole.Spec.ClusterIP, ClusterIPs: whole.Spec.ClusterIPs, Ports: ports},
	}}
}

// ServiceChanged takes a change of any Service, as a kube.Informer gives it.
func (e *Exports) ServiceChanged(before, after *v1.Service) {
	service := cmp.Or(after, before)
	name, now := types.NamespacedName{Namespace: service.Namespace, Name: service.Name}, exportOf(after)
	e.mu.Lock()
	was := e.services[name]
	if now.service == nil {
		delete(e.services, name)
	} else {
		e.services[name] = now
	}
	e.mu.Unlock()

	sameService := reflect.DeepEqual(was.service, now.service)
	if sameService && was.scope == now.scope {
		return
	}
	for _, pod := range e.group.opts.Pods.Pods() {
		if had, has := was.admits(pod.Namespace), now.admits(pod.Namespace); had != has || has && !sameService {
			e.observer.PodChanged(pod.UID)
		}
	}
}

// For implements provider.Exports.
func (e *Exports) For(namespace string) []*v1.Service {
	var services []*v1.Service
	e.mu.Lock()
	for _, export := range e.services {
		if export.admits(namespace) {
			services = append(services, export.service)
		}
	}
	e.mu.Unlock()
	slices.SortFunc(services, func(a, b *v1.Service) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return services
}

// Dial implements provider.Exports. The gateway alone decides what the pod may reach.
func (e *Exports) Dial(ctx context.Context, uid types.UID, service types.NamespacedName, port int32) (io.ReadWriteCloser, error) {
	pod, found := e.group.pod(uid)
	if !found {
		return nil, errNoSuchPod
	}
	stream, err := e.group.links[pod.Spec.NodeName].open(ctx, gateway.Request{
		Target: gateway.ServicePort, Pod: uid, Namespace: service.Namespace, Service: service.Name, Port: port,
	})
	if err == nil {
		return stream, nil
	}
	err = fmt.Errorf("cannot connect to port %d of the Service %s: %w", port, service, err)
	if !errors.Is(ctx.Err(), context.Canceled) && e.mayWarn(uid) {
		e.observer.Event(provider.Event{Pod: pod, Warning: true, Reason: reasonExportFailed, Message: err.Error()})
	}
	return nil, err
}

// mayWarn keeps a pod that retries in a loop from using up the allowance for its other events.
func (e *Exports) mayWarn(uid types.UID) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	_, warned := e.warned.Get(uid)
	if !warned {
		e.warned.Set(uid, nil, refusalPeriod)
	}
	return !warned
}

func (l *link) open(ctx context.Context, request gateway.Request) (*tunnel.Stream, error) {
	session, err := l.await(ctx, linkTimeout)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, exportDialTimeout, errSilent)
	defer cancel()
	return tunnel.Open(ctx, session, request)
}
