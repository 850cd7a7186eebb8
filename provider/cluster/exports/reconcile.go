package exports

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const (
	// passTimeout bounds all the requests of a pass. The next one goes on where it stopped.
	passTimeout = time.Minute
	// deploymentKey is the Deployment's among the failures, whose other keys are Services' names.
	deploymentKey = "deployment/" + relayName
)

// reconciler writes the relay's objects. Only the goroutine of Controller.Run uses it.
type reconciler struct {
	Options
	namespace  string
	deployment *appsv1.Deployment
	resync     func()

	// watching ends when a watch fails.
	watching     context.Context
	stopWatching func()
	deployments  *remoteapi.Cache[*appsv1.Deployment]
	pods         *remoteapi.Cache[*v1.Pod]
	// services comes from a list and from our writes. A watch's cache could show an address that is
	// no longer ours, so the watch only sets outdated.
	services map[string]*v1.Service
	outdated atomic.Bool
	// addresses has the last cluster IP of each Service, to get it back if someone deletes that.
	addresses map[string]string
	// failures holds the error of an object's last write, until it is time to try again.
	failures *utilcache.Expiring
	// removed says that nothing is left of a relay that is no longer needed.
	removed bool
}

func newReconciler(opts Options, resync func()) *reconciler {
	return &reconciler{
		Options: opts, namespace: opts.Owner.Namespace(relayHome), deployment: relayDeployment(opts), resync: resync,
		stopWatching: func() {}, addresses: map[string]string{}, failures: utilcache.NewExpiring(),
	}
}

// reconcile fails only if nothing can be said of the relay. One object's failure is in the view.
func (r *reconciler) reconcile(ctx, connection context.Context, wanted demand, dnsAddress string) (_ *view, err error) {
	ctx, cancel := remoteapi.Bind(ctx, connection, passTimeout)
	defer cancel()
	defer func() {
		if err != nil {
			r.outdated.Store(true)
		}
		if apierrors.IsForbidden(err) {
			r.stopWatching() // the role may have to be bound again
		}
	}()
	r.removed = false
	if err := r.EnsureNamespace(ctx, relayHome); err != nil {
		return nil, err
	}
	if err := r.watch(ctx, connection); err != nil {
		return nil, err
	}
	if r.outdated.Swap(false) {
		if err := r.listServices(ctx); err != nil {
			return nil, err
		}
	}
	if r.addresses[relayName] == "" {
		r.addresses[relayName] = dnsAddress
	}

	deployErr := r.attempt(deploymentKey, func() error { return r.applyDeployment(ctx, wanted.tolerations) })
	wishes := wanted.wishes()
	unmirrored, err := r.applyServices(ctx, wishes)
	if err != nil {
		return nil, err
	}
	r.retireMirrors(ctx, wishes, wanted.pods)
	// A write that lost a race is no failure to tell the pods of.
	for _, err := range unmirrored {
		if errors.Is(err, provider.ErrAgain) {
			return nil, err
		}
	}

	next := r.viewOf(wanted, wishes, unmirrored)
	next.notServing = whyNotServing(r.deployments.Get(r.namespace, relayName), r.pods.List())
	if next.notServing != "" && deployErr != nil && !errors.Is(deployErr, provider.ErrAgain) {
		next.notServing = deployErr.Error()
	}
	return next, nil
}

func (r *reconciler) isWatching() bool { return r.watching != nil && r.watching.Err() == nil }

// watch returns once the watches of the relay's namespace have synced.
func (r *reconciler) watch(ctx, connection context.Context) error {
	if r.isWatching() {
		return nil
	}
	rights := Rights()
	err := r.Client.EnsureRole(ctx, r.Owner, r.namespace, rights.Role, func() error {
		_, err := r.Client.Apps.Deployments(r.namespace).Get(ctx, relayName, metav1.GetOptions{})
		return remoteapi.IgnoreAbsent(err)
	})
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
		return fmt.Errorf("the agent lacks the rights (%s): %w", rights.Remedy, err)
	} else if err != nil {
		return err
	}

	watching, stop := context.WithCancelCause(connection)
	r.watching, r.stopWatching = watching, func() { stop(nil) }
	fail := func(err error) {
		stop(err)
		r.resync()
	}
	var lock sync.Mutex
	r.deployments = remoteapi.Watch[*appsv1.Deployment, *appsv1.Deployment]{
		Group: r.Client.Apps.RESTClient(), Resource: "deployments", Namespace: r.namespace, Labels: r.Owner.Labels(), Example: &appsv1.Deployment{},
		OnChange: func(*appsv1.Deployment, remoteapi.Change) { r.resync() }, OnFailure: fail,
	}.Start(watching, r.Client, &lock)
	r.pods = remoteapi.Watch[*v1.Pod, *v1.Pod]{
		Resource: "pods", Namespace: r.namespace, Labels: relayLabels(), Example: &v1.Pod{},
		OnChange: func(*v1.Pod, remoteapi.Change) { r.resync() }, OnFailure: fail,
	}.Start(watching, r.Client, &lock)
	services := remoteapi.Watch[*v1.Service, *metav1.ObjectMeta]{
		Resource: "services", Namespace: r.namespace, Example: &v1.Service{}, OnFailure: fail,
		Trim: func(service *v1.Service) *metav1.ObjectMeta { return new(remoteapi.Identity(service)) },
		OnChange: func(*metav1.ObjectMeta, remoteapi.Change) {
			r.outdated.Store(true)
			r.resync()
		},
	}.Start(watching, r.Client, &lock)

	r.outdated.Store(true)
	ctx, cancel := remoteapi.Bind(ctx, watching, 0)
	defer cancel()
	if !cache.WaitFor(ctx, "", r.deployments.Synced, r.pods.Synced, services.Synced) {
		r.stopWatching()
		return fmt.Errorf("cannot watch the remote namespace %s: %w", r.namespace, context.Cause(ctx))
	}
	return nil
}

func (r *reconciler) listServices(ctx context.Context) error {
	list, err := r.Client.Core.Services(r.namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("cannot list the relay's Services: %w", err)
	}
	r.services = map[string]*v1.Service{}
	for i := range list.Items {
		r.record(&list.Items[i])
	}
	return nil
}

func (r *reconciler) record(service *v1.Service) {
	r.services[service.Name], r.addresses[service.Name] = service, service.Spec.ClusterIP
}

// recentFailure is nil if it is time to write the object.
func (r *reconciler) recentFailure(key string) error {
	failure, _ := r.failures.Get(key)
	err, _ := failure.(error)
	return err
}

// attempt writes an object unless that has just failed, and sees to the retry.
func (r *reconciler) attempt(key string, write func() error) error {
	if err := r.recentFailure(key); err != nil {
		return err
	}
	err := write()
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || errors.Is(err, context.Canceled) {
		r.outdated.Store(true)
		time.AfterFunc(againDelay, r.resync)
		return provider.ErrAgain
	}
	if err != nil {
		r.Log.Debug("cannot write an object of the relay; retrying", "object", key, "error", err)
		r.outdated.Store(true) // the write may have been made
		r.failures.Set(key, err, retryDelay)
		time.AfterFunc(retryDelay, r.resync)
	}
	return err
}

func (r *reconciler) applyDeployment(ctx context.Context, tolerations []v1.Toleration) (err error) {
	deployments := r.Client.Apps.Deployments(r.namespace)
	if current := r.deployments.Get(r.namespace, relayName); current == nil {
		if _, err = deployments.Create(ctx, r.deployment.DeepCopy(), metav1.CreateOptions{}); apierrors.IsAlreadyExists(err) {
			if found, err := deployments.Get(ctx, relayName, metav1.GetOptions{}); err == nil && !r.Owner.Owns(found) {
				return remoteapi.NotOwned("Deployment", r.namespace+"/"+relayName)
			}
		}
	} else if updated := updatedDeployment(current, r.deployment, r.pods.List(), tolerations); updated != nil {
		_, err = deployments.Update(ctx, updated, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("cannot write its Deployment: %w", err)
	}
	return nil
}

// applyServices writes the name server's Service and the mirrors that are wanted.
func (r *reconciler) applyServices(ctx context.Context, wishes map[types.NamespacedName]wish) (unmirrored map[types.NamespacedName]error, _ error) {
	free := recoverPorts(r.services)
	unmirrored, mirrors := map[types.NamespacedName]error{}, map[types.NamespacedName]*v1.Service{}
	for home, wanted := range wishes {
		name := mirrorName(home)
		err := r.recentFailure(name)
		if err == nil {
			mirrors[home], err = activeMirror(r.Owner, wanted, r.services[name], free)
		}
		if err != nil {
			unmirrored[home] = err
			delete(mirrors, home)
		}
	}
	// The ports are on record as taken before any mirror has them.
	if err := r.attempt(relayName, func() error { return r.applyService(ctx, dnsService(r.Owner, r.services[relayName], free.next)) }); err != nil {
		return nil, fmt.Errorf("cannot write the Service of its name server: %w", err)
	}
	for home, mirror := range mirrors {
		if err := r.attempt(mirror.Name, func() error { return r.applyService(ctx, mirror) }); err != nil {
			unmirrored[home] = err
		}
	}
	return unmirrored, nil
}

func (r *reconciler) applyService(ctx context.Context, wanted *v1.Service) (err error) {
	services := r.Client.Core.Services(r.namespace)
	var written *v1.Service
	switch current := r.services[wanted.Name]; {
	case current == nil:
		wanted.Spec.ClusterIP = r.addresses[wanted.Name]
		written, err = services.Create(ctx, wanted, metav1.CreateOptions{})
		if apierrors.IsInvalid(err) && wanted.Spec.ClusterIP != "" {
			r.Log.Warn("a Service of the relay was deleted, and its address cannot be had again: restart the pods that use it",
				"service", wanted.Name, "address", wanted.Spec.ClusterIP, "error", err)
			wanted.Spec.ClusterIP = ""
			written, err = services.Create(ctx, wanted, metav1.CreateOptions{})
		}
	case !r.Owner.Owns(current):
		return remoteapi.NotOwned("Service", r.namespace+"/"+current.Name)
	case equality.Semantic.DeepEqual(wanted, current):
		return nil
	default:
		written, err = services.Update(ctx, wanted, metav1.UpdateOptions{})
	}
	if err == nil {
		r.record(written)
	}
	return err
}

func (r *reconciler) retireMirrors(ctx context.Context, wishes map[types.NamespacedName]wish, pods map[types.UID]string) {
	for name, current := range r.services {
		home, isMirror := homeOf(r.Owner, current)
		if _, wanted := wishes[home]; wanted || !isMirror {
			continue
		}
		// No pod waits for this, and attempt sees to the retry.
		_ = r.attempt(name, func() error {
			if retired := retiredMirror(current, pods); retired != nil {
				return r.applyService(ctx, retired)
			}
			return r.deleteService(ctx, current)
		})
	}
}

func (r *reconciler) deleteService(ctx context.Context, service *v1.Service) error {
	err := remoteapi.IgnoreAbsent(r.Client.Core.Services(r.namespace).Delete(ctx, service.Name, *metav1.NewPreconditionDeleteOptions(string(service.UID))))
	if err == nil {
		delete(r.services, service.Name)
		delete(r.addresses, service.Name)
	}
	return err
}

func (r *reconciler) viewOf(wanted demand, wishes map[types.NamespacedName]wish, unmirrored map[types.NamespacedName]error) *view {
	next := &view{
		demand: wanted, dnsAddress: r.services[relayName].Spec.ClusterIP, unmirrored: unmirrored,
		byName: map[types.NamespacedName]relay.Export{}, routes: map[int32]route{},
	}
	assigned := recoverPorts(r.services)
	for home, wish := range wishes {
		mirror := r.services[mirrorName(home)]
		if mirror == nil || !r.Owner.Owns(mirror) || mirror.Annotations[holdersKey] != "" {
			continue
		}
		next.byName[home] = exportOf(wish.service, mirror, assigned)
		for _, port := range next.byName[home].Ports {
			next.routes[port.RelayPort] = route{home, port.Port}
		}
	}
	next.table = slices.SortedFunc(maps.Values(next.byName), func(a, b relay.Export) int {
		return cmp.Or(cmp.Compare(a.Service.Namespace, b.Service.Namespace), cmp.Compare(a.Service.Name, b.Service.Name))
	})
	return next
}

// removeAll deletes the relay and its Services. It makes no request for a node that never had one.
func (r *reconciler) removeAll(ctx, connection context.Context) error {
	if r.removed || !r.HasNamespace(relayHome) {
		return nil
	}
	r.stopWatching()
	ctx, cancel := remoteapi.Bind(ctx, connection, passTimeout)
	defer cancel()
	err := r.deleteObjects(ctx)
	if apierrors.IsForbidden(err) {
		r.Log.Info("cannot look for a relay to remove; if one is left, delete its namespace", "namespace", r.namespace, "error", err)
		err = nil
	}
	r.removed = err == nil
	return err
}

func (r *reconciler) deleteObjects(ctx context.Context) error {
	if err := r.listServices(ctx); err != nil {
		return err
	}
	for _, service := range r.services {
		if r.Owner.Owns(service) {
			if err := r.deleteService(ctx, service); err != nil {
				return err
			}
		}
	}
	deployments := r.Client.Apps.Deployments(r.namespace)
	found, err := deployments.Get(ctx, relayName, metav1.GetOptions{})
	if err == nil && r.Owner.Owns(found) {
		r.Log.Info("removing the relay, which no pod needs any more", "namespace", r.namespace)
		err = deployments.Delete(ctx, relayName, *metav1.NewPreconditionDeleteOptions(string(found.UID)))
	}
	return remoteapi.IgnoreAbsent(err)
}
