package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	balancerGate      = "VKUBELET_FEATURE_GATES=LoadBalancer=true"
	balancerClass     = "virtual-kubelet.io/vkubelet"
	balancerCondition = "virtual-kubelet.io/LoadBalancer"
	balancerFinalizer = "virtual-kubelet.io/load-balancer"
	balancerClaim     = "virtual-kubelet.io/load-balancer-node"

	balancerAudit = `
- level: Metadata
  userGroups: ["system:nodes"]
  resources: [{group: "", resources: [services/status]}]
`
)

// balancerCluster is a control plane apart, as agents with the gate see each other across a cluster.
type balancerCluster struct {
	*controlplane.ControlPlane
	audit harness.Audit
}

func startBalancerCluster(t *testing.T) balancerCluster {
	t.Helper()
	dir := t.TempDir()
	audit := harness.Audit(dir)
	flags, err := audit.Flags(balancerAudit)
	expect.NoError(t, err)
	cluster, err := controlplane.Start(t.Context(), controlplane.Options{Tools: harness.Suite.Tools, Dir: filepath.Join(dir, "cluster"), APIServerFlags: flags})
	expect.NoError(t, err)
	t.Cleanup(cluster.Stop)
	return balancerCluster{cluster, audit}
}

// writers names, for each of the agents' writes to a Service, the node that sent it.
func (c balancerCluster) writers(t *testing.T, namespace, name string) (nodes []string) {
	t.Helper()
	for _, entry := range c.audit.Entries(t) {
		if entry.ObjectRef.Namespace == namespace && entry.ObjectRef.Name == name {
			nodes = append(nodes, strings.TrimPrefix(entry.User.Username, "system:node:"))
		}
	}
	return nodes
}

// newHosts prepares nodes, in order of name, with the addresses 127.0.0.1, 127.0.0.2 and so on.
func (c balancerCluster) newHosts(t *testing.T, count int) (hosts []*harness.Node) {
	t.Helper()
	for range count {
		hosts = append(hosts, harness.NewNodeIn(t, c.ControlPlane, balancerGate))
	}
	slices.SortFunc(hosts, func(a, b *harness.Node) int { return strings.Compare(a.Name, b.Name) })
	for i, n := range hosts {
		n.Env = append(n.Env, fmt.Sprint("VKUBELET_NODE_IP=127.0.0.", i+1))
	}
	return hosts
}

func applyBalancerManifest(n *harness.Node, file string) {
	n.T.Helper()
	harness.Succeed(n.T, n.Command("apply", "--namespace=", "--validate=false", "--filename="+filepath.Join(deployDir, "kubernetes", file)))
}

// balanced is the Services of a node's namespace.
type balanced struct {
	*harness.Node
	api     corev1.ServiceInterface
	history *harness.History[*v1.Service]
}

func balancedIn(n *harness.Node) balanced {
	b := balanced{n, n.Admin.CoreV1().Services(n.Name), harness.Record(n.T, n.Admin, &v1.Service{}, "services", n.Name, "")}
	n.T.Cleanup(func() {
		for _, v := range b.history.Latest() {
			if n.T.Failed() {
				n.T.Logf("Service %s (gone: %t, finalizers: %v): %v", v.Object.Name, v.Gone, v.Object.Finalizers, &v.Object.Status)
			}
			_ = b.api.Delete(context.Background(), v.Object.Name, metav1.DeleteOptions{}) // Some are gone already.
		}
	})
	return b
}

func (b balanced) create(name string, port int32, changes ...func(*v1.Service)) *v1.Service {
	b.T.Helper()
	service := &v1.Service{ObjectMeta: harness.Named(name), Spec: v1.ServiceSpec{
		Type: v1.ServiceTypeLoadBalancer, LoadBalancerClass: new(balancerClass), Selector: map[string]string{"app": name},
		Ports: []v1.ServicePort{{Name: "web", Port: port, TargetPort: intstr.FromString("http")}},
	}}
	for _, change := range changes {
		change(service)
	}
	service, err := b.api.Create(b.T.Context(), service, metav1.CreateOptions{})
	expect.NoError(b.T, err)
	return service
}

func (b balanced) patch(service *v1.Service, patch string) {
	b.T.Helper()
	_, err := b.api.Patch(b.T.Context(), service.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	expect.NoError(b.T, err)
}

func (b balanced) remove(service *v1.Service) {
	b.T.Helper()
	expect.NoError(b.T, b.api.Delete(b.T.Context(), service.Name, metav1.DeleteOptions{}))
}

func (b balanced) await(service *v1.Service, what string, condition func(*v1.Service) bool) *v1.Service {
	b.T.Helper()
	return b.history.Await(b.T, "Service "+service.Name+" to "+what, func(v harness.Version[*v1.Service]) bool {
		return v.Object.UID == service.UID && !v.Gone && condition(v.Object)
	})
}

// awaitStatus waits for the condition's reason, and for just these addresses.
func (b balanced) awaitStatus(service *v1.Service, reason string, addresses ...string) *v1.Service {
	b.T.Helper()
	return b.await(service, fmt.Sprint("be ", reason, " at ", addresses), func(s *v1.Service) bool {
		var shown []string
		for _, ingress := range s.Status.LoadBalancer.Ingress {
			shown = append(shown, ingress.IP+ingress.Hostname)
		}
		condition := meta.FindStatusCondition(s.Status.Conditions, balancerCondition)
		return condition != nil && condition.Reason == reason && slices.Equal(shown, addresses)
	})
}

func awaitServiceGone(t *testing.T, history *harness.History[*v1.Service], service *v1.Service) {
	t.Helper()
	history.Await(t, "Service "+service.Name+" to go", func(v harness.Version[*v1.Service]) bool { return v.Gone && v.Object.UID == service.UID })
}

func (b balanced) awaitWarning(service *v1.Service, reason, part string) {
	b.T.Helper()
	b.Events.Await(b.T, fmt.Sprintf("a warning %s with %q", reason, part), func(v harness.Version[*v1.Event]) bool {
		e := v.Object
		return e.InvolvedObject.UID == service.UID && e.Type == v1.EventTypeWarning && e.Reason == reason && strings.Contains(e.Message, part)
	})
}

// setEndpoints stands in for the controller, which refuses the loopback addresses that pods have
// here. Nothing connects to those that it gives.
func (b balanced) setEndpoints(service *v1.Service, nodes ...*harness.Node) {
	b.T.Helper()
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: service.Name, Labels: map[string]string{discoveryv1.LabelServiceName: service.Name}},
		AddressType: discoveryv1.AddressTypeIPv4,
	}
	for i, n := range nodes {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{fmt.Sprint("192.0.2.", i+1)}, NodeName: &n.Name})
	}
	api := b.Admin.DiscoveryV1().EndpointSlices(b.Name)
	_, err := api.Update(b.T.Context(), slice, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = api.Create(b.T.Context(), slice, metav1.CreateOptions{})
	}
	expect.NoError(b.T, err)
}

func hasNoBalancerMarks(s *v1.Service) bool {
	return !slices.Contains(s.Finalizers, balancerFinalizer) && len(s.Status.Conditions) == 0 && s.Annotations[balancerClaim] == ""
}
