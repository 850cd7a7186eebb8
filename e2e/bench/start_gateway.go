package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/util/retry"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

const (
	// homeNode runs the gateway's pod.
	homeNode = "home"
	// gatewayProgram is the binary's path in that pod's image.
	gatewayProgram = "/vkubelet"
)

// gatewayBench is a home cluster with kube-proxy, the gateway of its manifest, and nodes behind that.
type gatewayBench struct {
	*arena
	// started are stopped last first.
	started []*contender
	record  gateway.Record
}

func (g *gatewayBench) stop() {
	for _, c := range slices.Backward(g.started) {
		c.stop()
	}
}

func (g *gatewayBench) keep(c *contender, err error) error {
	if c != nil {
		g.started = append(g.started, c)
	}
	return err
}

func (g *gatewayBench) startHome(ctx context.Context) error {
	if err := g.keep(g.startContainerNode(ctx, homeNode)); err != nil {
		return err
	}
	proxy, err := g.newContender("kube-proxy", nil, controlplane.User{Name: "system:kube-proxy"})
	if g.keep(proxy, err) != nil {
		return err
	}
	if _, err := g.launch(proxy, proxy.command(g.programs.kubeProxy,
		"--kubeconfig="+proxy.path("kubeconfig"), "--hostname-override="+homeNode, "--cluster-cidr="+g.cluster.ClusterCIDR(), "--oom-score-adj=0",
		// The size of the table belongs to the real machine, not to a namespace. Zero leaves a setting alone.
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0",
	)); err != nil {
		return err
	}
	if err := g.installGateway(ctx); err != nil {
		return err
	}
	return g.eventually(ctx, "the gateway's record", func(ctx context.Context) error {
		service, err := g.client.CoreV1().Services(gateway.DefaultNamespace).Get(ctx, gateway.Name, metav1.GetOptions{})
		if err == nil {
			g.record, err = gateway.RecordOf(service)
		}
		return err
	})
}

// installGateway keeps the manifest's settings and limits. Its pod tolerates no node until it has our image.
func (g *gatewayBench) installGateway(ctx context.Context) error {
	image, err := g.pushGateway()
	if err != nil {
		return err
	}
	apply := exec.CommandContext(ctx, g.programs.controlPlane.Kubectl, "--kubeconfig="+g.cluster.Kubeconfig, "--cache-dir="+filepath.Join(g.dir, "kubectl"),
		"apply", "--filename="+filepath.Join(g.modules, "../../deploy/kubernetes/gateway.yaml"))
	if output, err := apply.CombinedOutput(); err != nil {
		return fmt.Errorf("kubectl apply: %w\n%s", err, output)
	}
	host, port, err := net.SplitHostPort(g.cluster.Address)
	if err != nil {
		return err
	}
	deployments := g.client.AppsV1().Deployments(gateway.DefaultNamespace)
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		deployment, err := deployments.Get(ctx, gateway.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		deployment.Spec.Replicas = new(int32(1))
		pod := &deployment.Spec.Template.Spec
		pod.NodeName, pod.Containers[0].Image = homeNode, image
		// This control plane's Service has no endpoints.
		pod.Containers[0].Env = append(pod.Containers[0].Env,
			v1.EnvVar{Name: "KUBERNETES_SERVICE_HOST", Value: host}, v1.EnvVar{Name: "KUBERNETES_SERVICE_PORT", Value: port})
		_, err = deployments.Update(ctx, deployment, metav1.UpdateOptions{})
		return err
	})
}

func (b *bench) pushGateway() (string, error) {
	binary, err := os.ReadFile(b.programs.vkubelet)
	if err != nil {
		return "", err
	}
	layer, err := registry.Files{gatewayProgram: {Data: binary}}.Tar()
	if err != nil {
		return "", err
	}
	image, err := registry.Image(registry.Config{Entrypoint: []string{gatewayProgram}}, layer)
	if err != nil {
		return "", err
	}
	return b.images.Push("vkubelet:bench", image)
}

// gatewayProcesses has two while one pod replaces another.
func gatewayProcesses() (procfs.Procs, error) {
	processes, err := procfs.AllProcs()
	return slices.DeleteFunc(processes, func(process procfs.Proc) bool {
		command, _ := process.CmdLine() // One that cannot be read has just ended.
		return !slices.Equal(command, []string{gatewayProgram, "gateway"})
	}), err
}

func gatewayProcess() (procfs.Proc, error) {
	found, err := gatewayProcesses()
	if len(found) != 1 {
		return procfs.Proc{}, errors.Join(fmt.Errorf("%d gateways are running", len(found)), err)
	}
	return found[0], nil
}

// server is a pod behind the gateway.
type server struct {
	pod  string
	port int
	// service is the address of its Service, and forwarded the one at which kubectl listens.
	service, forwarded string
}

// startServer starts a process node with these settings, and on it a pod that serves traffic at port.
func (g *gatewayBench) startServer(ctx context.Context, name string, port int, env ...string) (s server, err error) {
	env = append(env, "VKUBELET_GATEWAY=true", "VKUBELET_GATEWAY_HOST_PODS=true", "VKUBELET_NODE_IP="+machine.IP, "VKUBELET_LISTEN_ADDRESS="+machine.IP)
	if err := g.keep(g.startVkubelet(ctx, name, []string{name}, controlplane.Node(name), env)); err != nil {
		return s, err
	}
	labels := map[string]string{"app": name}
	pod := g.pod(name, name)
	pod.Labels, pod.Spec.Containers[0].Command = labels, []string{g.programs.self, fmt.Sprint("-serve=:", port)}
	if _, err := g.timePods(ctx, []string{name}, ready, func(ctx context.Context, _ int) error {
		_, err := g.client.CoreV1().Pods(metav1.NamespaceDefault).Create(ctx, pod, metav1.CreateOptions{})
		return err
	}); err != nil {
		return s, err
	}
	service, err := g.client.CoreV1().Services(metav1.NamespaceDefault).Create(ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       v1.ServiceSpec{Selector: labels, Ports: []v1.ServicePort{{Port: 80, TargetPort: intstr.FromInt(port)}}},
	}, metav1.CreateOptions{})
	if err != nil {
		return s, err
	}
	s = server{pod: name, port: port, service: net.JoinHostPort(service.Spec.ClusterIP, "80"), forwarded: net.JoinHostPort("127.0.0.1", strconv.Itoa(port+1000))}
	if err := g.awaitRules(ctx, service.Spec.ClusterIP); err != nil {
		return s, err
	}
	if err := g.awaitTraffic(ctx, s.service); err != nil {
		return s, err
	}
	return s, g.requireGatewayEndpoints(ctx, name)
}

// awaitRules waits for kube-proxy. The kernel would remember an earlier attempt as one with no
// translation, and fail a later connection that came to have the same source port.
func (g *gatewayBench) awaitRules(ctx context.Context, clusterIP string) error {
	return g.eventually(ctx, "kube-proxy's rules for "+clusterIP, func(ctx context.Context) error {
		rules, err := exec.CommandContext(ctx, "iptables", "--table=nat", "--list-rules", "KUBE-SERVICES").Output()
		if err == nil && !strings.Contains(string(rules), " "+clusterIP+"/32 ") {
			err = errors.New("there are none")
		}
		return err
	})
}

// requireGatewayEndpoints guards the figures: the pod is on this machine, so with an address it would be reached directly.
func (g *gatewayBench) requireGatewayEndpoints(ctx context.Context, name string) error {
	pod, err := g.client.CoreV1().Pods(metav1.NamespaceDefault).Get(ctx, name, metav1.GetOptions{})
	if err == nil && pod.Status.PodIP != "" {
		err = fmt.Errorf("pod %s has the address %s, so its Service does not lead through the gateway", name, pod.Status.PodIP)
	}
	return err
}

// portForward runs kubectl until the result is stopped.
func (g *gatewayBench) portForward(ctx context.Context, s server) (*contender, error) {
	c, err := g.newContender("kubectl", nil, controlplane.Admin())
	if err != nil {
		return nil, err
	}
	_, local, _ := net.SplitHostPort(s.forwarded)
	if _, err := g.launch(c, c.command(g.programs.controlPlane.Kubectl,
		"--kubeconfig="+c.path("kubeconfig"), "port-forward", "--address=127.0.0.1", s.pod, fmt.Sprint(local, ":", s.port))); err != nil {
		return nil, err
	}
	return c, g.awaitTraffic(ctx, s.forwarded)
}

func (g *gatewayBench) awaitTraffic(ctx context.Context, address string) error {
	return g.eventually(ctx, "an answer at "+address, func(ctx context.Context) error {
		conn, err := impatientDialer().DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		defer conn.Close()
		return exchange{Down: 1}.over(ctx, conn)
	})
}

// impatientDialer is for trying again soon, as a connection to a pod that is gone gets no answer.
func impatientDialer() *net.Dialer { return &net.Dialer{Timeout: 250 * time.Millisecond} }

func (a *arena) eventually(ctx context.Context, what string, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, a.stepPatience)
	defer cancel()
	for {
		attempt, cancel := context.WithTimeout(ctx, 10*time.Second)
		err := try(attempt)
		cancel()
		if err == nil {
			return nil
		}
		if cause := pause(ctx, 50*time.Millisecond); cause != nil {
			return fmt.Errorf("waiting for %s: %w (%w)", what, cause, err)
		}
	}
}
