package e2e

import (
	"os"
	"os/exec"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// withOwnMounts starts the agent in a mount namespace of its own, after a script that has no single quote.
func withOwnMounts(n *harness.Node, script string) {
	n.T.Helper()
	if err := exec.Command("unshare", "--mount", "true").Run(); err != nil {
		n.T.Skip("cannot make a mount namespace here")
	}
	startThrough(n, `exec unshare --mount sh -ec '`+script+`; exec "$@"' - "$@"`)
}

func TestProcessPodThatFillsTheSecretsTmpfsIsEvicted(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	withOwnMounts(n, "mount -t tmpfs -o size=16m tmpfs /dev/shm")
	n.Start()
	modest := n.Create(n.Pod("modest", "head -c 3000000 /dev/zero >/dev/shm/modest; echo written; "+harness.Idle))
	n.AwaitLogs(n.Await(modest, "be Ready", harness.Ready), "written")

	hog := n.Await(n.Create(n.Pod("hog", "cat /dev/zero >/dev/shm/hog || true; "+harness.Idle)), "end", harness.Finished)
	expect.Contains(t, "the hog's end", hog.Status.Reason+": "+hog.Status.Message, "Evicted: The node was low on room in /dev/shm")
	expect.Equal(t, "the next pod's output", n.Output(n.Pod("next", "echo room")), "room\n")
	expect.Equal(t, "the modest pod is Ready", harness.Ready(n.Get(modest)), true)
}

func TestConfinedPodHidesNoFilesFromItsLimits(t *testing.T) {
	t.Parallel()
	n := confiningNode(t)
	n.Start()
	n.AwaitLog("method=namespaces")
	hiding := n.Pod("hiding", "mkdir data/in; exec 3>data/in/file; chmod 0 data/in; head -c 3000000 /dev/zero >&3; "+harness.Idle)
	harness.Mount(hiding, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("2Mi"))}})
	hiding = n.Create(hiding)
	expectOOMKilled(n, n.Create(fillingSharedMemory(n)))
	expect.Equal(t, "the end of the pod with a closed folder", n.Await(hiding, "end", harness.Finished).Status.Reason, "Evicted")
}

func TestConfinedPodAtItsProcessLimitIsRefusedForksAndLives(t *testing.T) {
	t.Parallel()
	n := delegatedUser(t, "VKUBELET_POD_MAX_PIDS=60", "VKUBELET_PROCESS_UNCONFINED=")
	n.Start()
	// Once no more fit, all the children connect, and each that waits takes a thread of the broker.
	expect.Equal(t, "output", n.Output(n.Pod("forks", `exec perl -MSocket -e 'pipe GO, FULL; $address = sockaddr_un "socket";
		socket S, AF_UNIX, SOCK_STREAM, 0; bind S, $address; listen S, 0;
		for (; defined($child = fork); $children++) {
			next if $child; close FULL; <GO>; socket C, AF_UNIX, SOCK_STREAM, 0; connect C, $address; sleep 3600
		}
		close FULL; select undef, undef, undef, 0.02 * !!accept C, S for 1 .. $children; print "alive"'`)), "alive")
}

func TestProcessHostPathThatHangsHoldsUpNoOtherPod(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat("/dev/fuse"); err != nil {
		t.Skip(err)
	}
	n := harness.NewNode(t, "VKUBELET_POD_SYNC_WORKERS=1")
	dead := n.Scratch("dead")
	expect.NoError(t, os.Mkdir(dead, 0o755))
	n.Env = append(n.Env, "VKUBELET_ALLOWED_HOST_PATHS="+dead)
	// This is a FUSE server that never answers.
	withOwnMounts(n, "exec 9<>/dev/fuse; mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 dead "+dead)
	n.Start()
	pod := n.Pod("cached", harness.Idle)
	harness.Mount(pod, "cache", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: dead + "/go"}})
	pod = n.Create(pod)
	expect.Contains(t, "the event", n.AwaitEvent(pod, "FailedMount").Message, "does not answer")
	expect.Equal(t, "another pod's output", n.Output(n.Pod("other", "echo ran")), "ran\n")
	n.Delete(pod)
	n.AwaitGone(pod)
}
