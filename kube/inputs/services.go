package inputs

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// apiServiceName is the Service in the default namespace that every pod gets variables for.
const apiServiceName = "kubernetes"

// dnsServiceName is the cluster's DNS Service in kube-system, whichever server is behind it.
// Where it has another name, as on RKE2, this is the value of its dnsLabel.
const dnsServiceName, dnsLabel = "kube-dns", "k8s-app"

func newServiceInformer(client kube.CoreClient, changed func(before, after *v1.Service)) *kube.Informer[v1.Service] {
	services := kube.ListWatch(client, client.CoreV1().Services(metav1.NamespaceAll), "")
	informer := kube.NewInformer(services, &v1.Service{}, trimService, changed)
	_ = informer.AddIndexers(cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}) // it fails only for a name that is taken
	return informer
}

// ServicesIn returns those of a namespace's Services that have an address, in order of name. They must not be modified.
func (r *Resolver) ServicesIn(namespace string) []*v1.Service {
	services, _ := corelisters.NewServiceLister(r.services.GetIndexer()).Services(namespace).List(labels.Everything()) // A cache gives no error.
	services = slices.DeleteFunc(services, func(s *v1.Service) bool { return !hasAddress(s) })
	slices.SortFunc(services, func(a, b *v1.Service) int { return strings.Compare(a.Name, b.Name) })
	return services
}

// trimService keeps only what this file and the link to the gateway read.
func trimService(service *v1.Service) *v1.Service {
	trimmed := &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: service.Namespace, Name: service.Name, UID: service.UID, ResourceVersion: service.ResourceVersion},
		Spec:       v1.ServiceSpec{ClusterIP: service.Spec.ClusterIP, ClusterIPs: service.Spec.ClusterIPs},
	}
	if service.Labels[dnsLabel] == dnsServiceName {
		trimmed.Labels = map[string]string{dnsLabel: dnsServiceName}
	}
	if scope, found := service.Labels[gateway.ExportLabel]; found {
		metav1.SetMetaDataLabel(&trimmed.ObjectMeta, gateway.ExportLabel, scope)
	}
	if record, found := service.Annotations[gateway.RecordAnnotation]; found && service.Name == gateway.Name {
		trimmed.Annotations = map[string]string{gateway.RecordAnnotation: record}
	}
	for _, port := range service.Spec.Ports {
		trimmed.Spec.Ports = append(trimmed.Spec.Ports, v1.ServicePort{Name: port.Name, Protocol: port.Protocol, Port: port.Port})
	}
	return trimmed
}

// ClusterServices is what the pods of every namespace take from Services.
type ClusterServices struct {
	// API gives the KUBERNETES_* variables. It is nil if there is no such Service.
	API *v1.Service
	// Direct says that API has the API server's own address, as pods reach no cluster IP.
	Direct bool
	// DNS holds the addresses of the cluster's DNS Service.
	DNS []string
}

// ClusterServices returns them as they are now. They must not be modified.
func (r *Resolver) ClusterServices() (ClusterServices, error) {
	shared := ClusterServices{Direct: !r.opts.ReachesClusterIPs(), DNS: r.clusterDNS()}
	var err error
	if shared.Direct {
		shared.API, err = directAPIService(r.opts.APIServer)
	} else if api, found := r.services.Get(metav1.NamespaceDefault, apiServiceName); found && hasAddress(api) {
		shared.API = api
	}
	return shared, err
}

// serviceVars returns the pod's environment variables for Services.
func (r *Resolver) serviceVars(pod *v1.Pod) (map[string]string, error) {
	links := HasServiceLinks(pod)
	if !r.offline && (links || r.opts.ReachesClusterIPs()) && !r.HasSynced() {
		return nil, errors.New("services have not yet been read at least once, cannot construct envvars")
	}
	shared, err := r.origin.clusterServices()
	if err != nil {
		return nil, err
	}
	var services []*v1.Service
	if links {
		// Two Services can make the same variable, and the order decides which wins.
		services = r.origin.servicesIn(pod.Namespace)
	}
	isAPI := func(s *v1.Service) bool { return s.Name == apiServiceName }
	if shared.Direct {
		services = slices.DeleteFunc(services, isAPI)
	}
	if shared.API != nil && !slices.ContainsFunc(services, isAPI) {
		services = append(services, shared.API)
	}

	vars := map[string]string{}
	for _, service := range services {
		podspec.AddServiceVars(vars, service)
	}
	return vars, nil
}

// HasServiceLinks reports whether the pod gets variables for the Services of its namespace.
func HasServiceLinks(pod *v1.Pod) bool {
	return ptr.Deref(pod.Spec.EnableServiceLinks, v1.DefaultEnableServiceLinks)
}

// ServiceEnv implements provider.Inputs.
func (p *podInputs) ServiceEnv() ([]provider.EnvVar, error) {
	vars, err := p.resolver.serviceVars(p.pod.Load())
	var sorted []provider.EnvVar
	for _, name := range slices.Sorted(maps.Keys(vars)) {
		sorted = append(sorted, provider.EnvVar{Name: name, Value: vars[name]})
	}
	return sorted, err
}

// Services returns the cluster's Services as trimService leaves them. They must not be modified.
func (r *Resolver) Services() []*v1.Service { return r.services.List() }

// ClusterID is the UID of the Service default/kubernetes: of the objects that last
// as long as a cluster, the only one that a node may read.
func (r *Resolver) ClusterID() (string, error) {
	service, err := corelisters.NewServiceLister(r.services.GetIndexer()).Services(metav1.NamespaceDefault).Get(apiServiceName)
	if err != nil {
		return "", err
	}
	return string(service.UID), nil
}

// ClusterDNS implements provider.Inputs.
func (p *podInputs) ClusterDNS() []string {
	shared, _ := p.resolver.origin.clusterServices() // The error is about the API server's address, and Env reports it.
	return slices.Clone(shared.DNS)
}

func (r *Resolver) clusterDNS() []string {
	if service, found := r.services.Get(metav1.NamespaceSystem, dnsServiceName); found && hasAddress(service) {
		return service.Spec.ClusterIPs
	}
	for _, service := range r.ServicesIn(metav1.NamespaceSystem) {
		// A Service for the server's metrics may have the label too.
		servesDNS := slices.ContainsFunc(service.Spec.Ports, func(port v1.ServicePort) bool { return port.Port == 53 })
		if service.Labels[dnsLabel] == dnsServiceName && servesDNS {
			return service.Spec.ClusterIPs
		}
	}
	return nil
}

func hasAddress(service *v1.Service) bool {
	return service.Spec.ClusterIP != "" && service.Spec.ClusterIP != v1.ClusterIPNone && len(service.Spec.Ports) > 0
}

// directAPIService is the kubernetes Service as it would be with the API server's own address.
func directAPIService(server *url.URL) (*v1.Service, error) {
	schemePort := "443"
	if server.Scheme == "http" {
		schemePort = "80"
	}
	port, err := strconv.ParseUint(cmp.Or(server.Port(), schemePort), 10, 16)
	if err != nil {
		return nil, fmt.Errorf("the API server's port: %w", err)
	}
	return &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: apiServiceName},
		Spec:       v1.ServiceSpec{ClusterIP: server.Hostname(), Ports: []v1.ServicePort{{Name: "https", Port: int32(port)}}},
	}, nil
}
