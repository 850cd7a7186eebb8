// Package balancer mirrors home Services of type LoadBalancer to the remote cluster.
package balancer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// callTimeout leaves the caller time to report that the remote cluster does not answer.
const callTimeout = 10 * time.Second

// Rights returns what mirroring Services needs in the remote cluster.
func Rights() remoteapi.Rights {
	return remoteapi.Rights{
		Cluster:    []rbacv1.PolicyRule{remoteapi.Rule("", "services", "get list watch")},
		Namespaced: []rbacv1.PolicyRule{remoteapi.Rule("", "services", "create update delete")},
		Role:       "vkubelet-remote-load-balancer-namespace",
		Remedy:     "apply deploy/kubernetes/remote-load-balancer.yaml to the remote cluster",
	}
}

// Balancer implements provider.Balancer. All exported fields but Class are required.
type Balancer struct {
	Client *remoteapi.Client
	Owner  remoteapi.Owner
	// Class is that of new remote Services; empty means the remote cluster's default.
	Class string
	Log   *slog.Logger
	// Connection returns the context of the provider's connection, or why the remote cluster is unreachable.
	Connection func() (context.Context, error)
	// EnsureNamespace returns nil once the remote namespace for a home one is ready for use.
	EnsureNamespace func(ctx context.Context, home string) error

	mu       sync.Mutex
	observer provider.MirrorObserver
	// services is kept current until watchCtx ends.
	services *remoteapi.Cache[*metav1.ObjectMeta]
	watchCtx context.Context
}

// CheckBalancer implements provider.Balancer.
func (b *Balancer) CheckBalancer(ctx context.Context) error {
	connection, _ := b.Connection()
	if connection == nil {
		return nil
	}
	ctx, cancel := remoteapi.Bind(ctx, connection, callTimeout)
	defer cancel()
	missing, err := b.Client.MissingRights(ctx, Rights())
	if err != nil {
		b.Log.Warn("cannot ask the remote cluster about the rights to its Services", "error", err)
	} else if len(missing) > 0 {
		return fmt.Errorf("in the remote cluster: %s: %s", strings.Join(missing, "; "), Rights().Remedy)
	}
	return nil
}

// WatchMirrors implements provider.Balancer.
func (b *Balancer) WatchMirrors(observer provider.MirrorObserver) {
	b.mu.Lock()
	b.observer = observer
	b.mu.Unlock()
	if connection, err := b.Connection(); err == nil {
		b.OnConnected(connection)
	}
}

// OnConnected watches the remote Services until the connection ends. It does not block.
// A failure of this watch leaves the connection alone, because the pods use it too.
func (b *Balancer) OnConnected(connection context.Context) {
	b.mu.Lock()
	defer b.mu.Unlock()
	observer := b.observer
	if observer == nil || connection.Err() != nil {
		return
	}
	if b.watchCtx == connection { // it was only suspended
		observer.MirrorsChanged()
		return
	}
	var warn sync.Once
	services := remoteapi.Watch[*v1.Service, *metav1.ObjectMeta]{
		Resource: "services", Labels: b.Owner.Labels(), Example: &v1.Service{},
		Trim: func(service *v1.Service) *metav1.ObjectMeta {
			meta := remoteapi.Identity(service)
			meta.Labels, meta.Annotations = service.Labels, service.Annotations
			return &meta
		},
		OnChange: func(service *metav1.ObjectMeta, _ remoteapi.Change) {
			if home, ours := homeService(b.Owner, service); ours {
				observer.MirrorChanged(home)
			}
		},
		OnFailure: func(err error) {
			if connection.Err() == nil {
				warn.Do(func() { b.Log.Warn("cannot watch the remote Services; retrying", "error", err) })
			}
		},
	}.Start(connection, b.Client, &b.mu)
	b.services, b.watchCtx = services, connection
	go func() {
		if cache.WaitFor(connection, "", services.Synced) {
			observer.MirrorsChanged()
		}
	}()
}

// OnEvent passes on a remote event about a Service, if it is a warning about a mirror. It does not block.
func (b *Balancer) OnEvent(event *v1.Event) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.services == nil || event.Type != v1.EventTypeWarning {
		return
	}
	about := event.InvolvedObject
	if service := b.services.Get(about.Namespace, about.Name); service != nil && service.UID == about.UID {
		if home, ours := homeService(b.Owner, service); ours {
			b.observer.MirrorWarning(home, event.Reason, "in the remote cluster: "+event.Message)
		}
	}
}

// Mirror implements provider.Balancer.
func (b *Balancer) Mirror(ctx context.Context, home *v1.Service) (status *v1.LoadBalancerStatus, err error) {
	err = b.withMirror(ctx, types.NamespacedName{Namespace: home.Namespace, Name: home.Name}, func(ctx context.Context, current *v1.Service) error {
		status = &v1.LoadBalancerStatus{}
		if current != nil {
			if !b.owns(current) {
				return remoteapi.NotOwned("Service", current.Namespace+"/"+current.Name)
			}
			if current.DeletionTimestamp != nil {
				return nil // the watch reports when it can be created again
			}
			status = &current.Status.LoadBalancer
		}
		if err := checkSelector(home); err != nil {
			return err
		}
		return b.writeService(ctx, home, current)
	})
	return status, err
}

func (b *Balancer) writeService(ctx context.Context, home, current *v1.Service) error {
	wanted := remoteService(b.Owner, home, current, b.Class)
	if equality.Semantic.DeepEqual(wanted, current) {
		return nil
	}
	if err := b.EnsureNamespace(ctx, home.Namespace); err != nil {
		return err
	}
	err := b.ensureRole(ctx, wanted.Namespace)
	if services := b.Client.Core.Services(wanted.Namespace); err == nil && current == nil {
		_, err = services.Create(ctx, wanted, metav1.CreateOptions{})
	} else if err == nil {
		_, err = services.Update(ctx, wanted, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("the remote cluster refused the Service: %w", err)
	}
	return nil
}

// Unmirror implements provider.Balancer.
func (b *Balancer) Unmirror(ctx context.Context, home types.NamespacedName) (gone bool, err error) {
	err = b.withMirror(ctx, home, func(ctx context.Context, current *v1.Service) error {
		gone = current == nil || !b.owns(current)
		if gone || current.DeletionTimestamp != nil {
			return nil
		}
		err := b.ensureRole(ctx, current.Namespace)
		if err == nil {
			err = b.Client.Core.Services(current.Namespace).Delete(ctx, current.Name, *metav1.NewPreconditionDeleteOptions(string(current.UID)))
		}
		if remoteapi.IgnoreAbsent(err) != nil {
			return fmt.Errorf("cannot delete the remote Service: %w", err)
		}
		return provider.ErrAgain // a load balancer's finalizer may hold it
	})
	return gone, err
}

// withMirror calls do with the Service that has the mirror's name, or nil, and classifies the error.
func (b *Balancer) withMirror(ctx context.Context, home types.NamespacedName, do func(context.Context, *v1.Service) error) error {
	connection, err := b.Connection()
	if err != nil {
		return err
	}
	ctx, cancel := remoteapi.Bind(ctx, connection, callTimeout)
	defer cancel()
	current, err := b.Client.Core.Services(b.Owner.Namespace(home.Namespace)).Get(ctx, serviceName(home.Name), metav1.GetOptions{})
	switch {
	case err == nil:
		err = do(ctx, current)
	case remoteapi.IgnoreAbsent(err) == nil:
		err = do(ctx, nil)
	default:
		err = fmt.Errorf("cannot read the remote Service: %w", err)
	}
	switch _, unanswered := errors.AsType[*url.Error](err); {
	case err == nil:
		return nil
	case unanswered, ctx.Err() != nil, apierrors.IsUnexpectedServerError(err):
		return fmt.Errorf("%w: %w", provider.ErrUnreachable, err)
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
		return provider.ErrAgain
	}
	return err
}

func (b *Balancer) owns(remote *v1.Service) bool {
	_, ours := homeService(b.Owner, remote)
	return ours
}

func (b *Balancer) ensureRole(ctx context.Context, namespace string) error {
	needed := Rights()
	return b.Client.EnsureRole(ctx, b.Owner, namespace, needed.Role, func() error {
		denied, err := b.Client.Denied(ctx, namespace, needed.Namespaced)
		if len(denied) > 0 {
			return apierrors.NewForbidden(v1.Resource("services"), "", errors.New(needed.Remedy))
		}
		return err
	})
}

// serviceName begins with a letter, as a Service's name must.
func serviceName(home string) string {
	return remoteapi.HashedName("lb-"+home, "service", home)
}

// homeService returns the Service that a remote one mirrors. A copy has the labels and annotations too, but not the name.
func homeService(owner remoteapi.Owner, remote metav1.Object) (types.NamespacedName, bool) {
	annotations := remote.GetAnnotations()
	home := types.NamespacedName{Namespace: annotations[remoteapi.NamespaceKey], Name: annotations[remoteapi.NameKey]}
	return home, owner.Owns(remote) && remote.GetNamespace() == owner.Namespace(home.Namespace) && remote.GetName() == serviceName(home.Name)
}

// serviceAnnotationCrosses lets through what load balancers read, such as the request for an
// internal one. Others ask a cluster for DNS names and tunnels that are not the home Service's to have.
func serviceAnnotationCrosses(key string) bool {
	domain, _, _ := strings.Cut(key, "/")
	return !strings.HasPrefix(key, remoteapi.KeyPrefix) && (strings.Contains(key, "load-balancer") || strings.Contains(key, "loadbalancer") ||
		slices.Contains([]string{
			"service.beta.kubernetes.io", "service.kubernetes.io", "cloud.google.com", "networking.gke.io",
			"metallb.io", "metallb.universe.tf", "lbipam.cilium.io", "kube-vip.io",
		}, domain))
}

func checkSelector(home *v1.Service) error {
	if len(home.Spec.Selector) == 0 {
		return errors.New("spec.selector is empty, and endpoints that are kept by hand do not reach the remote cluster")
	}
	for _, key := range slices.Sorted(maps.Keys(home.Spec.Selector)) {
		if strings.HasPrefix(key, remoteapi.KeyPrefix) {
			return fmt.Errorf("spec.selector has the label %s, which remote pods are not given", key)
		}
	}
	return nil
}

// remoteService returns the mirror as it should be. It keeps what the remote cluster has
// allocated or added to the current one, which is nil if there is none. Only a new one takes the class.
func remoteService(owner remoteapi.Owner, home, current *v1.Service, class string) *v1.Service {
	remote, desired := current.DeepCopy(), home.Spec.DeepCopy()
	if remote == nil {
		remote = &v1.Service{ObjectMeta: owner.ObjectMeta(home.Namespace, home.Name, serviceName(home.Name))}
	}
	setServiceAnnotations(remote, home)

	spec := &remote.Spec
	if spec.Type != v1.ServiceTypeLoadBalancer && class != "" {
		spec.LoadBalancerClass = &class
	}
	spec.Type, spec.ExternalName, spec.ExternalIPs = v1.ServiceTypeLoadBalancer, "", nil
	spec.Selector = owner.Labels()
	maps.Copy(spec.Selector, desired.Selector)
	for i, port := range desired.Ports {
		desired.Ports[i].NodePort = 0
		if j := slices.IndexFunc(spec.Ports, func(p v1.ServicePort) bool { return p.Port == port.Port && p.Protocol == port.Protocol }); j >= 0 {
			desired.Ports[i].NodePort = spec.Ports[j].NodePort
		}
	}
	spec.Ports, spec.AllocateLoadBalancerNodePorts = desired.Ports, desired.AllocateLoadBalancerNodePorts
	spec.ExternalTrafficPolicy, spec.InternalTrafficPolicy = desired.ExternalTrafficPolicy, desired.InternalTrafficPolicy
	spec.SessionAffinity, spec.SessionAffinityConfig = desired.SessionAffinity, desired.SessionAffinityConfig
	spec.LoadBalancerIP, spec.LoadBalancerSourceRanges = desired.LoadBalancerIP, desired.LoadBalancerSourceRanges
	// ipFamilies is not copied: it usually holds the home cluster's defaults, which the remote one may lack.
	spec.IPFamilyPolicy, spec.PublishNotReadyAddresses = desired.IPFamilyPolicy, desired.PublishNotReadyAddresses
	return remote
}

// setServiceAnnotations records which keys came from home, to distinguish them from those that the remote cluster adds.
func setServiceAnnotations(remote, home *v1.Service) {
	for key := range strings.FieldsSeq(remote.Annotations[remoteapi.AppliedKey]) {
		if serviceAnnotationCrosses(key) {
			delete(remote.Annotations, key)
		}
	}
	var crossed []string
	for key, value := range home.Annotations {
		if serviceAnnotationCrosses(key) {
			remote.Annotations[key] = value
			crossed = append(crossed, key)
		}
	}
	slices.Sort(crossed)
	remote.Annotations[remoteapi.AppliedKey] = strings.Join(crossed, " ")
}
