//go:build linux

package network

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	cnitypes "github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// maxStderr keeps a plugin's error short enough for an event.
const maxStderr = 1024

// pluginRunner is the invoke.Exec for one attachment.
type pluginRunner struct {
	version.PluginDecoder
	// lock is inherited by plugins and their children, so it lasts as long as any of them.
	lock *os.File
}

func (*pluginRunner) FindInPath(plugin string, dirs []string) (string, error) {
	return invoke.FindInPath(plugin, dirs)
}

func (r *pluginRunner) ExecPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path)
	// libcni passes on the agent's environment, which may hold a token.
	cmd.Env = slices.DeleteFunc(environ, func(variable string) bool {
		return !strings.HasPrefix(variable, "CNI_") && !strings.HasPrefix(variable, "PATH=")
	})
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(stdin), &stdout, &stderr
	cmd.ExtraFiles = []*os.File{r.lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	err := cmd.Run()
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return stdout.Bytes(), nil
	}
	var reported cnitypes.Error
	switch {
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case json.Unmarshal(stdout.Bytes(), &reported) == nil && reported.Msg != "":
		err = &reported
	}
	if output := strings.TrimSpace(stderr.String()); output != "" {
		err = fmt.Errorf("%w; stderr: %q", err, output[max(0, len(output)-maxStderr):])
	}
	return nil, err
}

// pluginArgs are what plugins are told about a pod.
type pluginArgs struct {
	Namespace   string            `json:"namespace"`
	Name        string            `json:"name"`
	Ports       []portMapping     `json:"ports,omitempty"`
	Bandwidth   bandwidth         `json:"bandwidth,omitzero"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

type portMapping struct {
	HostPort      int32  `json:"hostPort"`
	ContainerPort int32  `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP,omitempty"`
}

// bandwidth is in bits, and bits a second.
type bandwidth struct {
	IngressRate  int64 `json:"ingressRate,omitempty"`
	IngressBurst int64 `json:"ingressBurst,omitempty"`
	EgressRate   int64 `json:"egressRate,omitempty"`
	EgressBurst  int64 `json:"egressBurst,omitempty"`
}

func pluginArgsOf(pod *v1.Pod) (args pluginArgs, err error) {
	args = pluginArgs{Namespace: pod.Namespace, Name: pod.Name, Ports: hostPorts(pod), Annotations: pod.Annotations}
	limits := &args.Bandwidth
	if limits.IngressRate, limits.IngressBurst, err = rate(pod, "kubernetes.io/ingress-bandwidth"); err != nil {
		return args, err
	}
	limits.EgressRate, limits.EgressBurst, err = rate(pod, "kubernetes.io/egress-bandwidth")
	return args, err
}

func hostPorts(pod *v1.Pod) []portMapping {
	sidecars := slices.DeleteFunc(slices.Clone(pod.Spec.InitContainers), func(c v1.Container) bool { return !podspec.IsSidecar(&c) })
	var mappings []portMapping
	for _, container := range slices.Concat(sidecars, pod.Spec.Containers) {
		for _, port := range container.Ports {
			protocol := strings.ToLower(string(cmp.Or(port.Protocol, v1.ProtocolTCP)))
			mapping := portMapping{port.HostPort, port.ContainerPort, protocol, port.HostIP}
			if port.HostPort > 0 && !slices.Contains(mappings, mapping) {
				mappings = append(mappings, mapping)
			}
		}
	}
	return mappings
}

func rate(pod *v1.Pod, annotation string) (perSecond, burst int64, err error) {
	text, ok := pod.Annotations[annotation]
	if !ok {
		return 0, 0, nil
	}
	quantity, err := resource.ParseQuantity(text)
	if err != nil || quantity.CmpInt64(1e3) < 0 || quantity.CmpInt64(1e15) > 0 {
		return 0, 0, fmt.Errorf("annotation %s is %q: it must be a quantity from 1k to 1P", annotation, text)
	}
	// Plugins want a burst, and Kubernetes has none. This is containerd's.
	return quantity.Value(), math.MaxUint32, nil
}

// capabilities go to the plugins that declare them.
func (a pluginArgs) capabilities() map[string]any {
	offered := map[string]any{}
	if len(a.Ports) > 0 {
		offered["portMappings"] = a.Ports
	}
	if a.Bandwidth != (bandwidth{}) {
		offered["bandwidth"] = a.Bandwidth
	}
	if len(a.Annotations) > 0 {
		offered["io.kubernetes.cri.pod-annotations"] = a.Annotations
	}
	return offered
}
