package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestLogsOptions(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("talker", "echo one; echo two; sleep 2; echo three")
	long := strings.Repeat("x", 100_000)
	pod.Spec.Containers = append(pod.Spec.Containers,
		n.Container("errors", "echo oops >&2"),
		n.Container("reopened", "echo again >/dev/stdout"),
		n.Container("long", `printf '%0100000d\nno newline' 0 | tr 0 x`))
	n.Output(pod)
	logs := func(flags ...string) string { return n.Kubectl(append([]string{"logs", pod.Name}, flags...)...) }

	expect.Equal(t, "--tail=2", logs("--tail=2"), "two\nthree\n")
	expect.Equal(t, "--limit-bytes=6", logs("--limit-bytes=6"), "one\ntw")
	expect.Equal(t, "--since=1h", logs("--since=1h"), "one\ntwo\nthree\n")
	expect.Equal(t, "--follow of a finished container", logs("--follow"), "one\ntwo\nthree\n")
	expect.Equal(t, "standard error", logs("--container=errors"), "oops\n")
	expect.Equal(t, "/dev/stdout", logs("--container=reopened"), "again\n")
	expect.Equal(t, "a long line is whole", logs("--container=long") == long+"\nno newline", true)

	stamp, text, _ := strings.Cut(logs("--timestamps", "--tail=1"), " ")
	expect.Equal(t, "the line after its timestamp", text, "three\n")
	at, err := time.Parse(time.RFC3339Nano, stamp)
	expect.NoError(t, err)
	expect.Equal(t, "--since-time of the last line", strings.HasSuffix(logs("--since-time="+at.Format(time.RFC3339)), "three\n"), true)
	expect.Equal(t, "--since-time after it", logs("--since-time="+at.Add(time.Second).Format(time.RFC3339)), "")
}

func TestLogsOfThePreviousRunAndOfNone(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("twice", `[ -e "$SCRATCH/ran" ] || { note ran yes; echo first; exit 1; }; echo second; `+harness.Idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.InitContainers = []v1.Container{n.Container("init", "await go")}
	pod = n.Await(n.Create(pod), "initialise", harness.Running("init"))
	expect.Contains(t, "logs before the start", harness.Execute(t, n.Command("logs", pod.Name, "--container=main")).Stderr, "waiting to start")

	n.Release("go")
	n.Await(pod, "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	expect.Equal(t, "logs", n.AwaitLogs(pod, "second"), "second\n")
	expect.Equal(t, "--previous", n.Kubectl("logs", pod.Name, "--previous"), "first\n")
	expect.Contains(t, "--previous with no earlier run", harness.Execute(t, n.Command("logs", pod.Name, "--container=init", "--previous")).Stderr, "not found")
}

func TestPitfallLogsTailZeroIsNotAll(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Run(n.Pod("ticking", "echo old; await go; while :; do echo new; sleep 0.2; done"))
	n.AwaitLogs(pod, "old")
	expect.Equal(t, "--tail=0", n.Kubectl("logs", pod.Name, "--tail=0"), "")
	out := harness.Follow(t, n.Command("logs", pod.Name, "--tail=0", "--follow"))
	n.Release("go")
	out.Await(t, "new\n")
	expect.Lacks(t, "--tail=0 --follow", out.String(), "old")
}

func TestPitfallLogsFollowLosesNothingAcrossRotations(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_POD_LOG_MAX_SIZE=64Ki", "VKUBELET_POD_LOG_MAX_FILES=3")
	// Each batch is about a file's worth, and waits until the one before has arrived.
	const batches, lines = 8, 1200
	script := []string{"echo line 0"}
	for batch := range batches {
		script = append(script, fmt.Sprint("await batch-", batch), count(batch*lines+1, (batch+1)*lines))
	}
	pod := n.Run(n.Pod("rotating", strings.Join(script, "\n")))
	cmd := n.Command("logs", pod.Name, "--follow")
	out := harness.Follow(t, cmd)
	for batch := range batches {
		out.Await(t, fmt.Sprintln("line", batch*lines))
		n.Release(fmt.Sprint("batch-", batch))
	}
	expect.NoError(t, cmd.Wait())
	all := numbered(0, batches*lines)
	expect.Equal(t, "the followed logs", out.String(), all)

	kept := n.Logs(pod)
	if !strings.HasSuffix(all, kept) || len(kept) == len(all) {
		t.Errorf("the %d bytes kept are not the end of the %d written", len(kept), len(all))
	}
	expect.Equal(t, "--tail across a rotation", n.Kubectl("logs", pod.Name, "--tail=2000"), numbered(batches*lines-1999, batches*lines))
}
