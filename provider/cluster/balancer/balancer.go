// Package balancer mirrors home Services of type LoadBalancer to the remote cluster.
package balancer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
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

// callTimeout leaves the caller time to report that the remote cluster is silent.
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
