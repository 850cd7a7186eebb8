package supervisor_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// edgeBench is a bench with volumes, a registry and an uplink.
type edgeBench struct {
	*bench
	dir     string
	offline atomic.Bool
	// registryUp is all that the image called remote needs.
	registryUp atomic.Bool
	nodeIP     atomic.Pointer[string]
	// lacksDNS keeps the sandboxes incomplete, and completed counts the refreshes that found it false.
	lacksDNS  atomic.Bool
	completed atomic.Int32
	// tokens holds the token that each run found at its start, by the run's ID.
	tokens map[string]string
}

func newEdgeBench(t *testing.T, dir string) *edgeBench {
	b := &edgeBench{bench: &bench{execRuntime: newExecRuntime(), t: t}, dir: dir, tokens: map[string]string{}}
	b.nodeIP.Store(new("127.0.0.1"))
	host := provider.Host{StateDir: dir, Offline: b.offline.Load, NodeIPs: func() []string { return b.Addresses(nil) }}
	var err error
	if b.pods, err = supervisor.Open(t.Context(), host, supervisor.Config{Name: "edge", Runtime: b}); err != nil {
		t.Fatal(err)
	}
	return b
}

func (*edgeBench) Check(*v1.Pod) error                          { return nil }
func (*edgeBench) HasSandbox(*v1.Pod) bool                      { return true }
func (*edgeBench) StopSandbox(context.Context, types.UID) error { return nil }
func (*edgeBench) Sandboxes() ([]types.UID, error)              { return nil, nil }
func (b *edgeBench) Addresses(*v1.Pod) []string                 { return []string{*b.nodeIP.Load()} }

func (b *edgeBench) StartSandbox(_ context.Context, pod *v1.Pod, _ provider.Inputs) ([]string, error) {
	return b.Addresses(pod), nil
}

func (b *edgeBench) RefreshSandbox(*v1.Pod, provider.Inputs) (bool, error) {
	if b.lacksDNS.Load() {
		return false, nil
	}
	b.completed.Add(1)
	return true, nil
}

func (b *edgeBench) PrepareVolume(_ context.Context, pod *v1.Pod, _ *v1.Volume, _ provider.Inputs) (supervisor.FileTarget, error) {
	return supervisor.FileTarget{Dir: filepath.Join(b.dir, string(pod.UID))}, nil
}

func (b *edgeBench) token(uid types.UID) string {
	token, err := os.ReadFile(filepath.Join(b.dir, string(uid), "token"))
	if err != nil {
		return "absent"
	}
	return string(token)
}

func (b *edgeBench) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	if request.Spec.Image == "remote" && !b.registryUp.Load() {
		return supervisor.Launch{}, &supervisor.WaitError{Reason: supervisor.ReasonImagePull, Err: errors.New("no route to host")}
	}
	if request.Pod.UID == "black-holed" && !request.Inputs.LastKnown() {
		<-ctx.Done()
		return supervisor.Launch{}, ctx.Err()
	}
	if _, err := request.Env(ctx); err != nil {
		return supervisor.Launch{}, err
	}
	b.locked(func() { b.tokens[request.ID] = b.token(request.Pod.UID) })
	return b.bench.CreateContainer(ctx, request)
}

// tokenInputs cannot be compared. They are last known if they have no token.
type tokenInputs struct {
	supervisor.NoCluster
	token []byte
}

func (in tokenInputs) LastKnown() bool { return in.token == nil }

func (in tokenInputs) Files(context.Context, *v1.Volume) ([]provider.File, error) {
	time.Sleep(10 * time.Millisecond)
	return []provider.File{{Path: "token", Data: in.token, Mode: 0o644, Token: true}}, nil
}

// give syncs a pod whose UID says what it is like, and lets a second pass.
func (b *edgeBench) give(in provider.Inputs, uids ...types.UID) {
	b.t.Helper()
	for _, uid := range uids {
		pod := benchPod(uid)
		pod.Spec.Volumes = []v1.Volume{{Name: "api", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{}}}}
		main := &pod.Spec.Containers[0]
		main.VolumeMounts = []v1.VolumeMount{{Name: "api", MountPath: "/api"}}
		if strings.HasPrefix(string(uid), "pulling") {
			main.Image = "remote"
		}
		if uid == "subpath" {
			main.VolumeMounts[0].SubPath = "token"
		}
		if _, err := b.pods.Sync(b.t.Context(), pod, in); err != nil {
			b.t.Fatal(err)
		}
	}
	time.Sleep(time.Second)
}

func (b *edgeBench) known(uid types.UID) provider.KnownPod {
	synctest.Wait()
	all := b.pods.KnownPods()
	return all[slices.IndexFunc(all, func(known provider.KnownPod) bool { return known.Pod.UID == uid })]
}

// want takes "Running", or the reason for which the container waits.
func (b *edgeBench) want(uid types.UID, state string, restarts int32) {
	b.t.Helper()
	status, got := b.known(uid).Status.Containers[0], "Running"
	if status.State.Running == nil {
		got = status.State.Waiting.Reason
	}
	if got != state || status.RestartCount != restarts {
		b.t.Errorf("%s is %s after %d restarts, want %s after %d", uid, got, status.RestartCount, state, restarts)
	}
}

// crashTwice leaves the pod in its first back-off, which lasts for ten seconds.
func (b *edgeBench) crashTwice(uid types.UID) {
	for _, attempt := range []string{"_main_0", "_main_1"} {
		b.exit(string(uid)+attempt, 1)
		synctest.Wait()
	}
}

func TestLastKnownInputsEndAPullThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newEdgeBench(t, t.TempDir())
		b.run()
		b.give(tokenInputs{token: []byte("fresh")}, "black-holed", "steady")
		b.want("black-holed", "ContainerCreating", 0)
		b.give(tokenInputs{}, "black-holed", "steady")
		b.want("black-holed", "Running", 0)
		b.want("steady", "Running", 0)
		if token := b.token("steady"); token != "fresh" {
			t.Errorf("the token is %q", token)
		}
	})
}

func TestInputsThatReplaceTheLastKnownEndEveryWaitAndRestartNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newEdgeBench(t, t.TempDir())
		b.run()
		all := []types.UID{"steady", "crashing", "pulling", "subpath"}
		b.give(tokenInputs{}, all...)
		b.crashTwice("crashing")
		b.registryUp.Store(true)
		// The same inputs again change nothing.
		b.give(tokenInputs{}, all...)
		b.want("steady", "Running", 0)
		b.want("crashing", "CrashLoopBackOff", 1)
		b.want("pulling", "ErrImagePull", 0)
		b.want("subpath", "CreateContainerConfigError", 0)
		if token := b.token("steady"); token != "absent" {
			t.Errorf("the token is %q", token)
		}

		b.nodeIP.Store(new("192.0.2.1"))
		b.give(tokenInputs{token: []byte("fresh")}, all...)
		b.want("steady", "Running", 0)
		b.want("crashing", "Running", 2)
		b.want("pulling", "Running", 0)
		b.want("subpath", "Running", 0)
		if running, restarted := b.token("steady"), b.tokens["crashing_main_2"]; running != "fresh" || restarted != "fresh" {
			t.Errorf("the running container has the token %q, and the restarted one found %q", running, restarted)
		}
		if ips := b.known("steady").Status.PodIPs; !slices.Equal(ips, []string{"192.0.2.1"}) {
			t.Errorf("the addresses are %v", ips)
		}

		if b.give(tokenInputs{}, "steady"); b.token("steady") != "fresh" {
			t.Errorf("last known inputs left the token %q", b.token("steady"))
		}
	})
}

func TestSandboxesFollowAnUplinkThatBringsNoAPIServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newEdgeBench(t, t.TempDir())
		b.run()
		b.lacksDNS.Store(true)
		b.give(tokenInputs{}, "steady")
		time.Sleep(time.Minute)

		b.lacksDNS.Store(false)
		time.Sleep(time.Minute)
		if calls := b.completed.Load(); calls != 1 {
			t.Errorf("the sandbox was completed %d times", calls)
		}

		b.nodeIP.Store(new("192.0.2.1"))
		if _, err := b.pods.Node(t.Context()); err != nil {
			t.Fatal(err)
		}
		if ips := b.known("steady").Status.PodIPs; !slices.Equal(ips, []string{"192.0.2.1"}) {
			t.Errorf("the addresses are %v", ips)
		}
		b.want("steady", "Running", 0)
	})
}

func TestReconnectedEndsOnlyTheWaitsFromTheOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, in := newEdgeBench(t, t.TempDir()), tokenInputs{token: []byte("fresh")}
		b.run()
		b.give(in, "crashing-before", "crashing-during", "pulling-before")
		b.crashTwice("crashing-before")
		b.offline.Store(true)
		b.give(in, "pulling-during")
		b.crashTwice("crashing-during")
		b.want("crashing-during", "CrashLoopBackOff", 1)

		b.registryUp.Store(true)
		b.offline.Store(false)
		b.pods.Reconnected()
		time.Sleep(100 * time.Millisecond)
		b.want("crashing-before", "CrashLoopBackOff", 1)
		b.want("crashing-during", "Running", 2)
		b.want("pulling-before", "ErrImagePull", 0)
		b.want("pulling-during", "Running", 0)

		b.pods.RetryPulls()
		b.want("pulling-before", "Running", 0)
	})
}

func TestCheckpointsTellTheNextSupervisorWhatItNeedsOffline(t *testing.T) {
	dir, staticUID := t.TempDir(), types.UID(strings.Repeat("a", podspec.StaticUIDLength))
	synctest.Test(t, func(t *testing.T) {
		b := newEdgeBench(t, dir)
		b.run()
		static := benchPod(staticUID)
		static.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
		_, err := b.pods.Sync(t.Context(), static, supervisor.NoCluster{})
		b.give(tokenInputs{}, "done", "stopped", "subpath")
		b.exit("done_main_0", 0)
		if _, stopErr := b.pods.Stop(t.Context(), benchPod("stopped"), time.Now()); errors.Join(err, stopErr) != nil {
			t.Fatal(err, stopErr)
		}
		time.Sleep(time.Second)
	})
	synctest.Test(t, func(t *testing.T) {
		b := newEdgeBench(t, dir)
		if known := b.known(staticUID); !podspec.IsStatic(known.Pod) || known.Terminating || known.Status.Finished() {
			t.Errorf("the static pod is %+v", known)
		}
		if known := b.known("done"); known.Terminating || known.Status.Phase != v1.PodSucceeded {
			t.Errorf("the pod that ended by itself is %+v", known)
		}
		if known := b.known("stopped"); !known.Terminating {
			t.Errorf("the pod that was stopped is %+v", known)
		}

		// The volume counts as mounted, and its token is still known to be absent.
		b.run()
		b.give(tokenInputs{}, "subpath")
		b.want("subpath", "CreateContainerConfigError", 0)
	})
}
