package container

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// killKeeper is kill -9, if there is one.
func (n node) killKeeper() {
	n.T.Helper()
	if keeper, err := n.Keeper(); err == nil && keeper.Kill() == nil {
		n.AwaitDeath(keeper.Pid)
	}
}

func TestContainersOutliveTheAgentAndTheKeeper(t *testing.T) {
	t.Parallel()
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "VKUBELET_OCI_RUNTIME="+runtime)
			n.Start()
			server := n.Run(n.pod("echo before; (await speak; echo meanwhile; note spoke yes) & " + serve))
			quitter := n.Run(n.pod("await quit; note quitting yes; exit 42"))

			n.Kill()
			n.Release("quit")
			n.Notes("quitting", 1)
			n.Start()
			expect.Equal(t, "ending", harness.Ending(harness.StatusOf(n.Await(quitter, "end", harness.Finished), "main").State), "Error 42")

			n.Kill()
			_, err := n.Keeper()
			expect.NoError(t, err)
			n.killKeeper()
			n.Release("speak")
			n.Notes("spoke", 1)
			awaitAnswer(t, server.Status.PodIP, server)
			n.Start()
			expect.Equal(t, "logs", n.AwaitLogs(server, "meanwhile"), "before\nmeanwhile\n")
			expect.Equal(t, "exec", n.exec(server, "hostname"), server.Name)
			expect.Equal(t, "status", n.Get(server).Status, server.Status)
			if ip := n.Run(n.pod(idle)).Status.PodIP; ip == server.Status.PodIP {
				t.Errorf("a second pod got the address %s", ip)
			}
			n.Delete(server)
			n.AwaitGone(server)
		})
	}
}

// laden is a server that has one of everything that must be given back.
func (n node) laden() (pod *v1.Pod, address string) {
	pod = n.pod(serve)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.ShareProcessNamespace = new(true)
	harness.Mount(pod, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})
	harness.Mount(pod, "part", emptyDir())
	lastMount(pod).SubPath = "sub"
	return pod, n.publish(pod)
}

func TestNothingLeaksWhenKilledDuringStartsAndStops(t *testing.T) {
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			killDuringStartsAndStops(t, newBridgeNode(t, "VKUBELET_OCI_RUNTIME="+runtime))
		})
	}
}

func killDuringStartsAndStops(t *testing.T, n node) {
	n.Start()
	// The first pod brings what all share, such as the bridge. The second shows
	// how long a start and a stop take here, so that the kills fall within them.
	var starting, stopping time.Duration
	for range 2 {
		pod, address := n.laden()
		began := time.Now()
		pod = n.Run(pod)
		starting = time.Since(began)
		awaitAnswer(t, address, pod)
		began = time.Now()
		n.remove(pod)
		n.awaitNoPodTraces()
		stopping = time.Since(began)
	}
	clean := n.Traces()

	const points = 9
	for point := range points {
		crash := func(within time.Duration) {
			time.Sleep(within * time.Duration(point) / points)
			n.Kill()
			if point%2 == 1 {
				n.killKeeper()
			}
		}
		pod, address := n.laden()
		pod = n.Create(pod)
		crash(starting)
		if point%3 == 1 {
			n.DeleteWithin(pod, 0)
		} else {
			n.Start()
			awaitAnswer(t, address, n.Await(pod, "be Ready", harness.Ready))
			n.DeleteWithin(pod, 1)
			crash(stopping)
		}
		n.Start()
		n.AwaitGone(pod)
		n.awaitTraces(fmt.Sprintf("a clean machine after kill %d of %d", point+1, points), clean)
	}
}

func TestResetLeavesTheMachineAsItWas(t *testing.T) {
	n := newBridgeNode(t)
	before := n.Traces()
	n.Start()
	pod, address := n.laden()
	pod = n.Run(pod)
	awaitAnswer(t, address, pod)
	n.Release("kept")
	during := n.Traces()
	for _, kind := range []string{"mount", "link", "route", "rule", "cgroup", "address", "file", "process"} {
		if !slices.ContainsFunc(during, func(trace string) bool { return strings.HasPrefix(trace, kind) && !slices.Contains(before, trace) }) {
			t.Errorf("this test sees no %s of a running pod", kind)
		}
	}

	if result := harness.Execute(t, n.Subcommand("reset")); result.Code == 0 {
		t.Errorf("reset went ahead under a running agent: %v", result)
	}
	awaitAnswer(t, address, pod)

	n.Kill()
	for range 2 {
		harness.Succeed(t, n.Subcommand("reset"))
		n.awaitTraces("the machine to be as it was", before)
	}
	expect.NoError(t, n.Sweep(expect.Patience))
	expect.Equal(t, "a file in a hostPath volume is kept", exists(n.Scratch("kept")), true)
	expect.Equal(t, "images are kept", exists(n.StateDir()+"/images"), false)

	// The machine is now a stranger to its Node, and would have to wait for the Lease to run out.
	n.DeleteWithin(pod, 0)
	expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	_ = n.Admin.CoordinationV1().Leases(v1.NamespaceNodeLease).Delete(t.Context(), n.Name, metav1.DeleteOptions{}) // It may have gone with the Node.
	n.Start()
	n.prints(n.pod("echo as new"), "as new")
}
