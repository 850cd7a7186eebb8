package kube

import (
	"cmp"
	"context"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	registrationv1 "k8s.io/client-go/kubernetes/typed/admissionregistration/v1"
	appsv1 "k8s.io/client-go/kubernetes/typed/apps/v1"
	authenticationv1 "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorizationv1 "k8s.io/client-go/kubernetes/typed/authorization/v1"
	certificatesv1 "k8s.io/client-go/kubernetes/typed/certificates/v1"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryv1 "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/flowcontrol"
)

// Groups has the typed clients of the API groups that the agent uses. They share one rate limit.
type Groups struct {
	registration   registrationv1.AdmissionregistrationV1Interface
	apps           appsv1.AppsV1Interface
	authentication authenticationv1.AuthenticationV1Interface
	authorization  authorizationv1.AuthorizationV1Interface
	certificates   certificatesv1.CertificatesV1Interface
	coordination   coordinationv1.CoordinationV1Interface
	core           corev1.CoreV1Interface
	discovery      discoveryv1.DiscoveryV1Interface
}

func newGroups(config rest.Config, client *http.Client) (*Groups, error) {
	if config.QPS > 0 {
		config.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(config.QPS, config.Burst)
	}
	var g Groups
	var errs [8]error
	g.registration, errs[0] = registrationv1.NewForConfigAndClient(&config, client)
	g.apps, errs[1] = appsv1.NewForConfigAndClient(&config, client)
	g.authentication, errs[2] = authenticationv1.NewForConfigAndClient(&config, client)
	g.authorization, errs[3] = authorizationv1.NewForConfigAndClient(&config, client)
	g.certificates, errs[4] = certificatesv1.NewForConfigAndClient(&config, client)
	g.coordination, errs[5] = coordinationv1.NewForConfigAndClient(&config, client)
	g.core, errs[6] = corev1.NewForConfigAndClient(&config, client)
	g.discovery, errs[7] = discoveryv1.NewForConfigAndClient(&config, client)
	return &g, cmp.Or(errs[:]...)
}

func (g *Groups) AdmissionregistrationV1() registrationv1.AdmissionregistrationV1Interface {
	return g.registration
}
func (g *Groups) AppsV1() appsv1.AppsV1Interface { return g.apps }
func (g *Groups) AuthenticationV1() authenticationv1.AuthenticationV1Interface {
	return g.authentication
}
func (g *Groups) AuthorizationV1() authorizationv1.AuthorizationV1Interface { return g.authorization }
func (g *Groups) CertificatesV1() certificatesv1.CertificatesV1Interface    { return g.certificates }
func (g *Groups) CoordinationV1() coordinationv1.CoordinationV1Interface    { return g.coordination }
func (g *Groups) CoreV1() corev1.CoreV1Interface                            { return g.core }
func (g *Groups) DiscoveryV1() discoveryv1.DiscoveryV1Interface             { return g.discovery }

// CoreClient is for a user of the core group alone.
type CoreClient interface {
	CoreV1() corev1.CoreV1Interface
}

// Watchable is the typed client of a resource.
type Watchable[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// ListWatch feeds an informer with one resource of the client's, narrowed by a field selector.
func ListWatch[List runtime.Object](client CoreClient, resource Watchable[List], selector string) cache.ListerWatcher {
	return cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
			opts.FieldSelector = selector
			return resource.List(ctx, opts)
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			opts.FieldSelector = selector
			return resource.Watch(ctx, opts)
		},
	}, client)
}
