package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

// node adds the tests' own helpers.
type node struct{ *gatewaysite.Node }

// startOffloading returns a cluster node.
func startOffloading(t *testing.T) node {
	t.Helper()
	n := node{site.NewClusterNode(t)}
	n.Start()
	return n
}

// startShop returns a container node whose pods the home Services reach through the gateway.
func startShop(t *testing.T, env ...string) node {
	t.Helper()
	n := node{site.NewContainerNode(t, append(env, "VKUBELET_GATEWAY_HOST_PODS=true")...)}
	n.Start()
	return n
}

// webScript answers with the names of its pod and of its node. The pod is Ready while /tmp/www/ready exists.
const webScript = `mkdir /tmp/www; cd /tmp/www; echo "$POD $NODE" >index.html; touch ready; httpd -p "$PORT"; echo serving; ` + gatewaysite.Idle

// webPod has the label app=web, and serves at a port named http.
func (n node) webPod(name string, port int32) *v1.Pod {
	field := func(path string) *v1.EnvVarSource {
		return &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}
	}
	pod := n.Pod(name, webScript)
	pod.Labels = map[string]string{"app": "web"}
	main := harness.MainOf(pod)
	main.Image = gatewaysite.Busybox
	main.Env = []v1.EnvVar{{Name: "POD", ValueFrom: field("metadata.name")}, {Name: "NODE", ValueFrom: field("spec.nodeName")}, {Name: "PORT", Value: fmt.Sprint(port)}}
	main.Ports = []v1.ContainerPort{{Name: "http", ContainerPort: port}}
	main.ReadinessProbe = &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/ready", Port: intstr.FromString("http")}},
		PeriodSeconds: 1, TimeoutSeconds: 10,
	}
	return pod
}

// webService leads from its port 80 to those pods.
func webService(name string) *v1.Service {
	return &v1.Service{ObjectMeta: harness.Named(name), Spec: v1.ServiceSpec{
		Selector: map[string]string{"app": "web"},
		Ports:    []v1.ServicePort{{Name: "web", Port: 80, TargetPort: intstr.FromString("http")}},
	}}
}

func (n node) createService(service *v1.Service) *v1.Service {
	n.T.Helper()
	created, err := n.Admin.CoreV1().Services(n.Name).Create(n.T.Context(), service, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	return created
}

// serveWeb runs the pod web behind the Service web, and returns once that answers.
func (n node) serveWeb() (*v1.Pod, *v1.Service) {
	n.T.Helper()
	service, pod := n.createService(webService("web")), n.Run(n.webPod("web", 8080))
	awaitAnswers(n.T, service.Spec.ClusterIP, "web")
	return pod, service
}

// get asks a webScript, on a connection of its own. address may be followed by a path.
func get(ctx context.Context, address string) (pod, node string, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address, nil)
	if err != nil {
		return "", "", err
	}
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 20 * time.Second}
	response, err := client.Do(request)
	if err != nil {
		return "", "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	words := strings.Fields(string(body))
	if err != nil || response.StatusCode != http.StatusOK || len(words) != 2 {
		return "", "", errors.Join(fmt.Errorf("%s: %q", response.Status, body), err)
	}
	return words[0], words[1], nil
}

// awaitAnswers waits until a run of requests all succeed, and come from exactly these pods.
func awaitAnswers(t *testing.T, address string, pods ...string) {
	t.Helper()
	expect.Eventually(t, fmt.Sprintf("answers from %q at %s", pods, address), func(ctx context.Context) error {
		var got []string
		for range 20 {
			pod, _, err := get(ctx, address)
			if err != nil {
				return err
			}
			got = append(got, pod)
		}
		slices.Sort(got)
		if got = slices.Compact(got); !slices.Equal(got, pods) {
			return fmt.Errorf("they come from %q", got)
		}
		return nil
	})
}

func awaitNoAnswer(t *testing.T, address string) {
	t.Helper()
	expect.Eventually(t, address+" to stop answering", func(ctx context.Context) error {
		if pod, _, err := get(ctx, address); err == nil {
			return fmt.Errorf("%s answers", pod)
		}
		return nil
	})
}

// connects reports whether a TCP connection from a network namespace succeeds. Empty means the machine's.
func connects(t *testing.T, netns, ip string, port int32) bool {
	t.Helper()
	return harness.Execute(t, child.CommandIn(netns, "busybox", "nc", "-w", "20", ip, fmt.Sprint(port), "-e", "true")).Code == 0
}

// podPorts returns the gateway's ports in its slices of a Service.
func (n node) podPorts(service *v1.Service) (ports []int32) {
	n.T.Helper()
	list, err := n.Admin.DiscoveryV1().EndpointSlices(n.Name).List(n.T.Context(), metav1.ListOptions{
		LabelSelector: discoveryv1.LabelManagedBy + "=gateway.virtual-kubelet.io," + discoveryv1.LabelServiceName + "=" + service.Name,
	})
	expect.NoError(n.T, err)
	for _, slice := range list.Items {
		for _, port := range slice.Ports {
			ports = append(ports, *port.Port)
		}
	}
	slices.Sort(ports)
	return ports
}

func (n node) awaitNoSlices(service *v1.Service) {
	n.T.Helper()
	expect.Eventually(n.T, "the gateway's slices to go", func(context.Context) error {
		if ports := n.podPorts(service); len(ports) > 0 {
			return fmt.Errorf("they have the ports %d", ports)
		}
		return nil
	})
}

func kubeletPort(node *v1.Node) int32 { return node.Status.DaemonEndpoints.KubeletEndpoint.Port }

// servingGateway waits for one.
func servingGateway(t *testing.T) (record gateway.Record, pod *v1.Pod) {
	t.Helper()
	expect.Eventually(t, "a gateway", func(ctx context.Context) (err error) {
		record, pod, err = site.Gateway(ctx)
		return err
	})
	return record, pod
}

// awaitWarning waits for one about an object, with these words in its message.
func (n node) awaitWarning(object metav1.Object, words string) {
	n.T.Helper()
	event := n.Events.Await(n.T, fmt.Sprintf("a warning about %s with %q", object.GetName(), words), func(v harness.Version[*v1.Event]) bool {
		return v.Object.InvolvedObject.UID == object.GetUID() && v.Object.Type == v1.EventTypeWarning && strings.Contains(v.Object.Message, words)
	})
	n.T.Logf("%s %s: %s: %s", event.InvolvedObject.Kind, object.GetName(), event.Reason, event.Message)
}

// isolate makes a NetworkPolicy that lets only these peers connect to the pods with the label app=app.
func (n node) isolate(name, app string, from ...networkingv1.NetworkPolicyPeer) {
	n.T.Helper()
	policy := &networkingv1.NetworkPolicy{ObjectMeta: harness.Named(name), Spec: networkingv1.NetworkPolicySpec{
		PodSelector: metav1.LabelSelector{MatchLabels: map[string]string{"app": app}},
	}}
	if len(from) > 0 {
		policy.Spec.Ingress = []networkingv1.NetworkPolicyIngressRule{{From: from}}
	}
	_, err := n.Admin.NetworkingV1().NetworkPolicies(n.Name).Create(n.T.Context(), policy, metav1.CreateOptions{})
	expect.NoError(n.T, err)
}

// exec runs a script in the pod, through kubectl.
func (n node) exec(pod *v1.Pod, script string) harness.Outcome {
	n.T.Helper()
	return harness.Execute(n.T, n.Command("exec", "--namespace="+pod.Namespace, pod.Name, "--", "sh", "-c", script))
}

// awaitWebLogs is AwaitLogs for a webPod, when the way to the node may be down.
func (n node) awaitWebLogs(pod *v1.Pod) {
	n.T.Helper()
	const part = "serving"
	expect.Eventually(n.T, "the logs of pod "+pod.Name, func(ctx context.Context) error {
		logs, err := n.Pods.GetLogs(pod.Name, &v1.PodLogOptions{}).DoRaw(ctx)
		if err == nil && !strings.Contains(string(logs), part) {
			return fmt.Errorf("no %q in %q", part, logs)
		}
		return err
	})
}

func hostPort(ip string, port int32) string { return net.JoinHostPort(ip, fmt.Sprint(port)) }
