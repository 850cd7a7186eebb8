//go:build linux

package cgroup

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func testOptions() Options {
	return Options{Name: "n", PodPIDs: 64, Capacity: list("cpu=4 memory=1Gi"), Reserved: list("cpu=1 memory=256Mi")}
}

// host runs real containers, made of the machine's own programs, in real cgroups.
type host struct {
	*Tree
	t              *testing.T
	runtime, state string
}

func newHost(t *testing.T, runtime string) *host {
	t.Helper()
	isolate.Need(t)
	if _, err := exec.LookPath(runtime); err != nil {
		isolate.Skip(t, err.Error())
	}
	h := &host{t: t, runtime: runtime, state: t.TempDir()}
	var err error
	h.Tree, err = Open(testOptions())
	must(t, err)
	t.Cleanup(func() {
		must(t, h.Reset())
		h.expectGone("vkubelet-n")
	})
	return h
}

func eachRuntime(t *testing.T, test func(*testing.T, *host)) {
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) { test(t, newHost(t, runtime)) })
	}
}

func (h *host) call(args ...string) {
	h.t.Helper()
	// A container would hold a pipe open.
	output, err := os.Create(filepath.Join(h.t.TempDir(), "output"))
	must(h.t, err)
	defer output.Close()
	cmd := exec.Command(h.runtime, append([]string{"--root", h.state}, args...)...)
	cmd.Stdout, cmd.Stderr = output, output
	if err := cmd.Run(); err != nil {
		text, _ := readText(output.Name())
		h.t.Fatalf("%s: %v: %s", cmd, err, text)
	}
}

// start runs the pod's container of this index, with its name for an ID.
func (h *host) start(pod *v1.Pod, index int, script string) {
	h.t.Helper()
	must(h.t, h.EnsurePod(pod))
	c, bundle := &pod.Spec.Containers[index], h.t.TempDir()
	spec := specs.Spec{
		Version: "1.0.2",
		Root:    &specs.Root{Path: h.t.TempDir()},
		Process: &specs.Process{Args: []string{"sh", "-c", script}, Env: []string{"PATH=/usr/bin:/bin"}, Cwd: "/", OOMScoreAdj: new(h.OOMScoreAdj(pod, c))},
		Mounts:  []specs.Mount{{Destination: "/proc", Type: "proc", Source: "proc"}, {Destination: "/dev", Type: "tmpfs", Source: "tmpfs"}},
		Linux: &specs.Linux{
			CgroupsPath: h.ContainerPath(pod, c.Name),
			Resources:   h.Resources(pod, c),
			Namespaces:  []specs.LinuxNamespace{{Type: specs.MountNamespace}, {Type: specs.PIDNamespace}},
		},
	}
	for _, dir := range []string{"/bin", "/lib", "/lib64", "/usr"} {
		if exists(dir) {
			spec.Mounts = append(spec.Mounts, specs.Mount{Destination: dir, Type: "bind", Source: dir, Options: []string{"bind", "ro"}})
		}
	}
	data, err := json.Marshal(spec)
	must(h.t, err)
	must(h.t, os.WriteFile(filepath.Join(bundle, "config.json"), data, 0o600))
	h.call("run", "--detach", "--bundle", bundle, c.Name)
}

func (h *host) expect(group string, want limits) {
	h.t.Helper()
	if h.Unified() {
		want.shares = sharesOfWeight(weightOf(want.shares))
	}
	if got, err := h.fs.limits(group); got != want || err != nil {
		h.t.Errorf("%s has %+v (%v), want %+v", group, got, err, want)
	}
}

func (h *host) expectGone(group string) {
	h.t.Helper()
	for _, hierarchy := range []string{"", "*"} {
		if left, _ := filepath.Glob(filepath.Join(mountPoint, hierarchy, group)); len(left) > 0 {
			h.t.Errorf("left behind: %v", left)
		}
	}
}
