package batch

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"time"
)

// State is a job's state as Slurm prints it. A flag such as COMPLETING hides the state under it.
type State string

// The states that this package gives a meaning.
const (
	Pending     State = "PENDING"
	Running     State = "RUNNING"
	Suspended   State = "SUSPENDED"
	Completing  State = "COMPLETING"
	Requeued    State = "REQUEUED"
	Completed   State = "COMPLETED"
	Failed      State = "FAILED"
	Cancelled   State = "CANCELLED"
	Timeout     State = "TIMEOUT"
	Deadline    State = "DEADLINE"
	OutOfMemory State = "OUT_OF_MEMORY"
	Preempted   State = "PREEMPTED"
	NodeFail    State = "NODE_FAIL"
	BootFail    State = "BOOT_FAIL"
)

// Pending reports whether the job waits for its script to be started.
func (s State) Pending() bool {
	switch s {
	case Pending, "CONFIGURING", "POWER_UP_NODE", "RESV_DEL_HOLD", "EXPEDITING":
		return true
	}
	return s.requeued()
}

func (s State) requeued() bool {
	return s == Requeued || s == "REQUEUE_HOLD" || s == "REQUEUE_FED" || s == "SPECIAL_EXIT"
}

// Ended reports whether the job is over. A state that a later Slurm adds is neither Pending
// nor Ended, so such a job is over once it has left the queue.
func (s State) Ended() bool {
	switch s {
	case Completed, Failed, Cancelled, Timeout, Deadline,
		OutOfMemory, Preempted, NodeFail, BootFail:
		return true
	}
	return false
}

// active reports whether the job has its node. One that is REVOKED runs on another cluster of a federation.
func (s State) active() bool {
	switch s {
	case Running, Suspended, Completing, "STOPPED", "SIGNALING", "RESIZING", "STAGE_OUT", "REVOKED":
		return true
	}
	return false
}

// Job is what Slurm knows of one.
type Job struct {
	ID, Name, WorkDir string
	State             State
	// Reason is why the job waits or has failed, such as Resources. It may be empty.
	Reason string
	// Node is empty until the job has one.
	Node string
	// TimeLimit is zero if there is none.
	TimeLimit time.Duration
	// ExitCode is the script's, unless it ended by a Signal.
	ExitCode, Signal int
	// Restarts counts how often Slurm has put the job back in the queue, as it may for an
	// administrator or after a failed launch, whatever the job asked for.
	Restarts int
}

// Failure is why Slurm ended a job, in the terms of a pod's status.
type Failure struct {
	Reason, Message string
	// Disrupted says that the job was ended through no fault of its own.
	Disrupted bool
}

// Failure is nil unless Slurm itself ended the job's run. Ask it of a job that has Ended, has
// left the queue, or is back in the queue after it started.
func (j Job) Failure() *Failure {
	job := strings.TrimSpace("Slurm job " + j.ID)
	node := cmp.Or(j.Node, "its node")
	switch j.State {
	case Timeout:
		message := job + " reached its time limit"
		if j.TimeLimit > 0 {
			message += " of " + TimeLimit(j.TimeLimit).String()
		}
		return &Failure{Reason: "TimeLimitExceeded", Message: message}
	case Deadline:
		return &Failure{Reason: "DeadlineExceeded", Message: job + " could not end before the deadline that Slurm has for it"}
	case OutOfMemory:
		return &Failure{Reason: "OOMKilled", Message: job + " ran out of memory"}
	case Cancelled:
		return &Failure{Reason: "Cancelled", Message: job + " was cancelled"}
	case Preempted:
		return &Failure{Reason: "Preempted", Message: job + " was preempted", Disrupted: true}
	case NodeFail:
		return &Failure{Reason: "NodeFailure", Message: fmt.Sprintf("%s was lost, as %s failed", job, node), Disrupted: true}
	case BootFail:
		return &Failure{Reason: "NodeFailure", Message: fmt.Sprintf("%s did not start, as %s failed to boot", job, node), Disrupted: true}
	case Failed:
		return j.failed(job)
	case Completed:
		return nil
	}
	switch {
	case j.State.requeued(), j.State.Pending() && j.Restarts > 0:
		return &Failure{Reason: "Requeued", Message: job + " was put back in the queue, but a pod runs only once", Disrupted: true}
	case j.State == "", j.State.Pending(), j.State.active():
		return nil
	}
	return &Failure{Reason: "JobFailed", Message: fmt.Sprintf("%s ended in the state %s", job, j.State)}
}

// launchSignal is what Slurm shows as the signal of a job whose output file it could not open.
const launchSignal = 53

// failed tells a script that exited with an error from the other causes of FAILED.
func (j Job) failed(job string) *Failure {
	switch {
	case j.Signal == launchSignal:
		return &Failure{Reason: "LaunchFailed", Message: job + " could not be launched: its node may lack the shared folder, or be unable to write to it"}
	case j.Signal != 0 && j.Node != "":
		return &Failure{Reason: "JobFailed", Message: fmt.Sprintf("%s was killed by signal %d", job, j.Signal)}
	case j.Signal == 0 && j.ExitCode != 0 && (j.Reason == "" || j.Reason == "NonZeroExitCode"):
		return nil
	}
	return &Failure{Reason: "LaunchFailed", Message: fmt.Sprintf("%s could not be launched: %s", job, cmp.Or(j.Reason, "Slurm gives no reason"))}
}

// StateFromOutput finds in a job's output file why slurmstepd ended the job. The controller
// forgets a job within minutes, and not every site keeps accounts.
func StateFromOutput(path string) (State, bool) {
	const tail = 64 << 10
	file, err := os.Open(path)
	if err != nil {
		return "", false
	}
	defer file.Close()
	// This fails for a shorter file, which is then read from its start.
	_, _ = file.Seek(-tail, io.SeekEnd)
	text, _ := io.ReadAll(io.LimitReader(file, tail))

	// Up to 24.11 a line starts with the program's name, and later with the time.
	lines := regexp.MustCompile(`(?m)^(?:\[[^\]\n]*\] ?)?(?:slurmstepd\S*: )?error: (.*)$`).FindAllStringSubmatch(string(text), -1)
	var state State
	for _, line := range lines {
		says := func(words string) bool { return strings.Contains(line[1], words) }
		switch verdict := strings.HasPrefix(line[1], "*** JOB "); {
		case verdict && says("DUE TO TIME LIMIT"):
			return Timeout, true
		case verdict && says("DUE TO PREEMPTION"):
			return Preempted, true
		case verdict && says("DUE TO NODE FAILURE"):
			return NodeFail, true
		case verdict && says("DUE TO JOB REQUEUE"):
			return Requeued, true
		case says("Exceeded job memory limit"):
			return OutOfMemory, true
		case verdict && says(" CANCELLED AT "):
			state = Cancelled
		case state == "" && (says(" oom-kill event") || says(" oom_kill event")):
			// This is written at the end for any process ever killed, so a verdict outranks it.
			state = OutOfMemory
		}
	}
	return state, state != ""
}
