package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

// traffic is a client that never stops asking.
type traffic struct {
	mu       sync.Mutex
	requests int
	nodes    map[string]string // of each pod that has answered
	lost     []error
}

// sendTraffic runs until stop is called.
func sendTraffic(t *testing.T, address string) (tr *traffic, stop func()) {
	tr = &traffic{nodes: map[string]string{}}
	ctx, cancel := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	for range 2 {
		clients.Go(func() {
			for pace := time.Tick(20 * time.Millisecond); ctx.Err() == nil; <-pace {
				pod, node, err := get(context.WithoutCancel(ctx), address)
				tr.mu.Lock()
				tr.requests++
				if err != nil {
					tr.lost = append(tr.lost, fmt.Errorf("%s: %w", time.Now().Format(time.StampMilli), err))
				} else {
					tr.nodes[pod] = node
				}
				tr.mu.Unlock()
			}
		})
	}
	return tr, func() { cancel(); clients.Wait() }
}

// awaitPods waits until that many pods on each of the nodes have answered.
func (tr *traffic) awaitPods(t *testing.T, count int, nodes ...string) {
	t.Helper()
	expect.Eventually(t, fmt.Sprintf("answers from %d pods on each of %q", count, nodes), func(context.Context) error {
		tr.mu.Lock()
		defer tr.mu.Unlock()
		pods := map[string]int{}
		for _, node := range tr.nodes {
			pods[node]++
		}
		for _, node := range nodes {
			if pods[node] < count {
				return fmt.Errorf("they come from %v", tr.nodes)
			}
		}
		return nil
	})
}

// spreadDeployment has one web pod at home and one on the node, in each revision.
func (n node) spreadDeployment() *appsv1.Deployment {
	pod := n.webPod("", 8080)
	selector := &metav1.LabelSelector{MatchLabels: pod.Labels}
	pod.Spec.NodeName, pod.Spec.RestartPolicy = "", v1.RestartPolicyAlways
	pod.Spec.Tolerations = []v1.Toleration{{Key: "virtual-kubelet.io/provider", Operator: v1.TolerationOpExists}}
	pod.Spec.Affinity = &v1.Affinity{NodeAffinity: &v1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &v1.NodeSelector{
		NodeSelectorTerms: []v1.NodeSelectorTerm{{MatchExpressions: []v1.NodeSelectorRequirement{
			{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpIn, Values: []string{gatewaysite.HomeNode, n.Name}},
		}}},
	}}}
	pod.Spec.TopologySpreadConstraints = []v1.TopologySpreadConstraint{{
		MaxSkew: 1, TopologyKey: v1.LabelHostname, WhenUnsatisfiable: v1.DoNotSchedule,
		LabelSelector: selector, MatchLabelKeys: []string{appsv1.DefaultDeploymentUniqueLabelKey},
	}}
	harness.MainOf(pod).Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 5}}}
	return &appsv1.Deployment{ObjectMeta: harness.Named("web"), Spec: appsv1.DeploymentSpec{
		Replicas: new(int32(2)), Selector: selector, Template: v1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec},
	}}
}

func TestRolloutOverHomeAndRemoteLosesNoRequest(t *testing.T) {
	t.Parallel()
	n := startOffloading(t)
	service := n.createService(webService("web"))
	_, err := n.Admin.AppsV1().Deployments(n.Name).Create(t.Context(), n.spreadDeployment(), metav1.CreateOptions{})
	expect.NoError(t, err)
	n.Kubectl("rollout", "status", "deployment/web")
	old, err := n.Pods.List(t.Context(), metav1.ListOptions{})
	expect.NoError(t, err)
	awaitAnswers(t, service.Spec.ClusterIP, old.Items[0].Name, old.Items[1].Name)

	tr, stop := sendTraffic(t, service.Spec.ClusterIP)
	defer stop()
	tr.awaitPods(t, 1, gatewaysite.HomeNode, n.Name)
	n.Kubectl("rollout", "restart", "deployment/web")
	for _, pod := range old.Items {
		n.AwaitGone(&pod)
	}
	tr.awaitPods(t, 2, gatewaysite.HomeNode, n.Name)
	stop()
	t.Logf("%d requests", tr.requests)
	if len(tr.lost) > 0 {
		t.Errorf("%d were lost:\n%v", len(tr.lost), errors.Join(tr.lost...))
	}
}

const ingress = `
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web}
spec:
  rules:
    - http:
        paths: [{path: /index.html, pathType: Exact, backend: {service: {name: web, port: {name: web}}}}]
`

func TestNodePortAndIngressReachAnOffloadedPod(t *testing.T) {
	long(t)
	t.Parallel()
	n := startOffloading(t)
	service := webService("web")
	service.Spec.Type = v1.ServiceTypeNodePort
	service = n.createService(service)
	pod := n.webPod("web", 8080)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(600))
	harness.MainOf(pod).Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 600}}}
	pod = n.Run(pod)
	expect.Equal(t, "the pod's address", pod.Status.PodIP, "")
	awaitAnswers(t, hostPort(machine.IP, service.Spec.Ports[0].NodePort), "web")

	manifest, log := filepath.Join(n.Dir, "ingress.yaml"), filepath.Join(n.Dir, "traefik.log")
	expect.NoError(t, os.WriteFile(manifest, []byte(ingress), 0o600))
	n.Kubectl("create", "--filename="+manifest)
	const entry = machine.IP + ":8000"
	cmd := exec.Command(traefik, "--entrypoints.web.address="+entry, "--providers.kubernetesingress.namespaces="+n.Name,
		"--global.checknewversion=false", "--global.sendanonymoususage=false")
	cmd.Dir, cmd.Env = n.Dir, []string{"KUBECONFIG=" + n.Cluster.Kubeconfig}
	controller, err := child.Start(cmd, log)
	expect.NoError(t, err)
	defer func() {
		if controller.Kill(); t.Failed() {
			t.Log(child.Tail(log, 20))
		}
	}()
	awaitAnswers(t, entry+"/index.html", "web")

	// Traefik keeps one endpoint for each address, which must not be that of a pod that terminates.
	n.Run(n.webPod("web-2", 8080))
	n.Delete(pod)
	awaitAnswers(t, entry+"/index.html", "web-2")
	n.DeleteWithin(pod, 1)
}

func TestNamedPortsAndReadinessAreFollowed(t *testing.T) {
	long(t)
	t.Parallel()
	n := startOffloading(t)
	address := n.createService(webService("web")).Spec.ClusterIP
	a, b := n.Create(n.webPod("a", 8080)), n.Create(n.webPod("b", 9090))
	awaitAnswers(t, address, "a", "b")

	n.Kubectl("exec", a.Name, "--", "rm", "/tmp/www/ready")
	awaitAnswers(t, address, "b")
	n.Kubectl("exec", a.Name, "--", "touch", "/tmp/www/ready")
	awaitAnswers(t, address, "a", "b")
	n.Kubectl("label", "pod", b.Name, "app-")
	awaitAnswers(t, address, "a")
	n.Delete(a)
	awaitNoAnswer(t, address)
}

func TestIsolatedPodIsNotExposed(t *testing.T) {
	long(t)
	t.Parallel()
	n := startOffloading(t)
	pod, service := n.serveWeb()
	n.isolate("closed", "web")
	n.awaitWarning(pod, "NetworkPolicy")
	awaitNoAnswer(t, service.Spec.ClusterIP)
	n.awaitNoSlices(service)
	n.Kubectl("delete", "networkpolicy", "closed")
	awaitAnswers(t, service.Spec.ClusterIP, "web")
}

func TestWhatCannotBeCarriedGetsAnEvent(t *testing.T) {
	long(t)
	t.Parallel()
	n := startOffloading(t)
	mixed, headless := webService("mixed"), webService("headless")
	mixed.Spec.Ports = append(mixed.Spec.Ports, v1.ServicePort{Name: "quic", Protocol: v1.ProtocolUDP, Port: 443})
	headless.Spec.ClusterIP = v1.ClusterIPNone
	mixed, headless = n.createService(mixed), n.createService(headless)
	n.Run(n.webPod("web", 8080))

	n.awaitWarning(mixed, "UDP")
	n.awaitWarning(headless, "headless")
	awaitAnswers(t, mixed.Spec.ClusterIP, "web")
	expect.Equal(t, "the ports for the headless Service", n.podPorts(headless), nil)
}

func TestStalledStreamsHoldUpNoOther(t *testing.T) {
	long(t)
	t.Parallel()
	n := startShop(t)
	web, service := n.serveWeb()
	// It writes without end, and never reads.
	flood := n.Pod("flood", "nc -ll -p 9000 -e cat /dev/zero & "+gatewaysite.Idle)
	flood.Labels = map[string]string{"app": "flood"}
	n.Run(flood)
	address := hostPort(n.createService(&v1.Service{ObjectMeta: harness.Named("flood"), Spec: v1.ServiceSpec{
		Selector: flood.Labels, Ports: []v1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(9000)}},
	}}).Spec.ClusterIP, 80)

	stalled := make([]net.Conn, 4)
	for i := range stalled {
		expect.Eventually(t, "the flood", func(ctx context.Context) (err error) {
			stalled[i], err = new(net.Dialer).DialContext(ctx, "tcp", address)
			return err
		})
		defer stalled[i].Close()
		fill(t, stalled[i])
	}
	awaitAnswers(t, service.Spec.ClusterIP, "web")
	expect.Contains(t, "the logs", n.Logs(web), "serving")
	for _, conn := range stalled {
		expect.NoError(t, conn.SetDeadline(time.Now().Add(expect.Patience)))
		_, err := io.CopyN(io.Discard, conn, 32<<20)
		expect.NoError(t, err)
	}
}

// fill writes until every buffer on the way is full.
func fill(t *testing.T, conn net.Conn) {
	t.Helper()
	for chunk := make([]byte, 1<<20); ; {
		expect.NoError(t, conn.SetDeadline(time.Now().Add(time.Second)))
		written, err := conn.Write(chunk)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			expect.NoError(t, err)
		} else if written == 0 {
			return
		}
	}
}
