package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/provider"
)

var _ provider.Balancer = (*cluster)(nil)

// WatchMirrors implements provider.Balancer.
func (c *cluster) WatchMirrors(observer provider.MirrorObserver) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.balancer = observer
	if c.session != nil {
		c.watchServices(c.session)
	}
}

// watchServices needs the lock. Its failure does not end the session, which is the pods' too.
func (c *cluster) watchServices(s *session) {
	observer := c.balancer
	if observer == nil {
		return
	}
	if s.services != nil { // the session was suspended
		observer.MirrorsChanged()
		return
	}
	var complain sync.Once
	var synced cache.DoneChecker
	s.services, synced = watchOf[*v1.Service, *metav1.ObjectMeta]{
		resource: "services", labels: c.owner.mark().String(), example: &v1.Service{},
		trim: func(service *v1.Service) *metav1.ObjectMeta {
			kept := identityOf(service)
			kept.Labels, kept.Annotations = service.Labels, service.Annotations
			return &kept
		},
		handle: func(service *metav1.ObjectMeta, _ change) {
			if home, ours := c.owner.homeService(service); ours {
				observer.MirrorChanged(home)
			}
		},
		broken: func(err error) {
			if s.ctx.Err() == nil {
				complain.Do(func() { c.host.Log.Warn("Cannot watch the remote Services; retrying", "err", err) })
			}
		},
	}.start(s.ctx, c)
	go func() {
		if cache.WaitFor(s.ctx, "", synced) {
			observer.MirrorsChanged()
		}
	}()
}

// sawServiceEvent passes on what a remote load balancer has against a mirror. It needs the lock.
func (c *cluster) sawServiceEvent(event *v1.Event) {
	if c.session == nil || c.session.services == nil {
		return
	}
	about := event.InvolvedObject
	object, _, _ := c.session.services.GetByKey(about.Namespace + "/" + about.Name) // an informer's store gives no errors
	if service, found := object.(*metav1.ObjectMeta); found && service.UID == about.UID {
		if home, ours := c.owner.homeService(service); ours {
			c.balancer.MirrorWarning(home, event.Reason, "in the remote cluster: "+event.Message)
		}
	}
}

// Mirror implements provider.Balancer.
func (c *cluster) Mirror(ctx context.Context, home *v1.Service) (status *v1.LoadBalancerStatus, err error) {
	key := types.NamespacedName{Namespace: home.Namespace, Name: home.Name}
	err = c.withMirror(ctx, key, func(ctx context.Context, s *session, current *v1.Service) error {
		status = &v1.LoadBalancerStatus{}
		if current != nil {
			if _, ours := c.owner.homeService(current); !ours {
				return notOurs("Service", current.Namespace+"/"+current.Name)
			}
			if current.DeletionTimestamp != nil {
				return nil // the watch tells when it can be made anew
			}
			status = &current.Status.LoadBalancer
		}
		if err := checkSelector(home); err != nil {
			return err
		}
		return c.writeService(ctx, s, home, current)
	})
	return status, err
}

func (c *cluster) writeService(ctx context.Context, s *session, home, current *v1.Service) error {
	wanted := c.owner.remoteService(home, current, c.options.LoadBalancerClass)
	if equality.Semantic.DeepEqual(wanted, current) {
		return nil
	}
	if err := c.ensureSpace(ctx, s, home.Namespace); err != nil {
		return err
	}
	err := c.grantServices(ctx, wanted.Namespace)
	if services := c.client.CoreV1().Services(wanted.Namespace); err == nil && current == nil {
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
func (c *cluster) Unmirror(ctx context.Context, home types.NamespacedName) (gone bool, err error) {
	err = c.withMirror(ctx, home, func(ctx context.Context, _ *session, current *v1.Service) error {
		if gone = current == nil; !gone {
			_, ours := c.owner.homeService(current)
			gone = !ours
		}
		if gone || current.DeletionTimestamp != nil {
			return nil
		}
		err := c.grantServices(ctx, current.Namespace)
		if err == nil {
			err = c.client.CoreV1().Services(current.Namespace).Delete(ctx, current.Name, metav1.DeleteOptions{
				Preconditions: &metav1.Preconditions{UID: &current.UID},
			})
		}
		if err != nil && !isAbsent(err) {
			return fmt.Errorf("cannot delete the remote Service: %w", err)
		}
		return provider.ErrAgain // a load balancer's finalizer may hold it
	})
	return gone, err
}

// withMirror calls do with the server's Service under the mirror's name, or nil, and sorts the errors.
func (c *cluster) withMirror(ctx context.Context, home types.NamespacedName, do func(context.Context, *session, *v1.Service) error) error {
	s, err := c.connected()
	if err != nil {
		return err
	}
	// The caller is left time to report a silence.
	ctx, cancel := s.bind(ctx, removeTimeout)
	defer cancel()
	current, err := c.client.CoreV1().Services(c.owner.namespace(home.Namespace)).Get(ctx, serviceName(home.Name), metav1.GetOptions{})
	switch {
	case err == nil:
		err = do(ctx, s, current)
	case isAbsent(err):
		err = do(ctx, s, nil)
	default:
		err = fmt.Errorf("cannot read the remote Service: %w", err)
	}
	switch _, unanswered := errors.AsType[*url.Error](err); {
	case err == nil:
		return nil
	case unanswered, ctx.Err() != nil, apierrors.IsUnexpectedServerError(err):
		return fmt.Errorf("%w: %w", provider.ErrUnreachable, err)
	case errors.Is(err, errNotYet), apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
		return provider.ErrAgain
	}
	return err
}
