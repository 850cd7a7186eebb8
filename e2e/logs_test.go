package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func TestLogsOptions(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("talker", "echo one; echo two; sleep 2; echo three")
	long := strings.Repeat("x", 100_000)
	pod.Spec.Containers = append(pod.Spec.Containers,
		n.container("errors", "echo oops >&2"),
		n.container("reopened", "echo again >/dev/stdout"),
		n.container("long", `printf '%0100000d\nno newline' 0 | tr 0 x`))
	n.output(pod)
	logs := func(flags ...string) string { return n.kubectl(append([]string{"logs", pod.Name}, flags...)...) }

	equal(t, "--tail=2", logs("--tail=2"), "two\nthree\n")
	equal(t, "--limit-bytes=6", logs("--limit-bytes=6"), "one\ntw")
	equal(t, "--since=1h", logs("--since=1h"), "one\ntwo\nthree\n")
	equal(t, "--follow of a finished container", logs("--follow"), "one\ntwo\nthree\n")
	equal(t, "standard error", logs("--container=errors"), "oops\n")
	equal(t, "/dev/stdout", logs("--container=reopened"), "again\n")
	equal(t, "a long line is whole", logs("--container=long") == long+"\nno newline", true)

	stamp, text, _ := strings.Cut(logs("--timestamps", "--tail=1"), " ")
	equal(t, "the line after its timestamp", text, "three\n")
	at, err := time.Parse(time.RFC3339Nano, stamp)
	check(t, err)
	equal(t, "--since-time of the last line", strings.HasSuffix(logs("--since-time="+at.Format(time.RFC3339)), "three\n"), true)
	equal(t, "--since-time after it", logs("--since-time="+at.Add(time.Second).Format(time.RFC3339)), "")
}

func TestLogsOfThePreviousRunAndOfNone(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("twice", `[ -e "$SCRATCH/ran" ] || { note ran yes; echo first; exit 1; }; echo second; `+idle)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod.Spec.InitContainers = []v1.Container{n.container("init", "await go")}
	pod = n.await(n.create(pod), "initialise", running("init"))
	contains(t, "logs before the start", execute(t, n.command("logs", pod.Name, "--container=main")).Stderr, "waiting to start")

	n.release("go")
	n.await(pod, "run again", func(pod *v1.Pod) bool { return restarted(pod) && ready(pod) })
	equal(t, "logs", n.awaitLogs(pod, "second"), "second\n")
	equal(t, "--previous", n.kubectl("logs", pod.Name, "--previous"), "first\n")
	contains(t, "--previous with no earlier run", execute(t, n.command("logs", pod.Name, "--container=init", "--previous")).Stderr, "not found")
}

func TestPitfallLogsTailZeroIsNotAll(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.run(n.pod("ticking", "echo old; await go; while :; do echo new; sleep 0.2; done"))
	n.awaitLogs(pod, "old")
	equal(t, "--tail=0", n.kubectl("logs", pod.Name, "--tail=0"), "")
	out := follow(t, n.command("logs", pod.Name, "--tail=0", "--follow"))
	n.release("go")
	out.await(t, "new\n")
	lacks(t, "--tail=0 --follow", out.String(), "old")
}

func TestPitfallLogsFollowLosesNothingAcrossRotations(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_POD_LOG_MAX_SIZE=64Ki", "VKUBELET_POD_LOG_MAX_FILES=3")
	// Each batch is about a file's worth, and waits until the one before has arrived.
	const batches, lines = 8, 1200
	script := []string{"echo line 0"}
	for batch := range batches {
		script = append(script, fmt.Sprint("await batch-", batch), count(batch*lines+1, (batch+1)*lines))
	}
	pod := n.run(n.pod("rotating", strings.Join(script, "\n")))
	cmd := n.command("logs", pod.Name, "--follow")
	out := follow(t, cmd)
	for batch := range batches {
		out.await(t, fmt.Sprintln("line", batch*lines))
		n.release(fmt.Sprint("batch-", batch))
	}
	check(t, cmd.Wait())
	all := numbered(0, batches*lines)
	equal(t, "the followed logs", out.String(), all)

	kept := n.logs(pod)
	if !strings.HasSuffix(all, kept) || len(kept) == len(all) {
		t.Errorf("the %d bytes kept are not the end of the %d written", len(kept), len(all))
	}
	equal(t, "--tail across a rotation", n.kubectl("logs", pod.Name, "--tail=2000"), numbered(batches*lines-1999, batches*lines))
}
