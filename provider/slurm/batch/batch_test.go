package batch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/vkubelet/vkubelet/provider"
)

// scripted returns a client whose command of that name is a shell script, which finds its own
// folder in $HOME. These tests cover what other versions and sites print; e2e/slurm has a real Slurm.
// They are not parallel, as a script cannot be run while a forked child still has it open for writing.
func scripted(t *testing.T, name, script string) (client *Client, dir string) {
	t.Helper()
	dir = t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\nPATH=/usr/bin:/bin\n"+script+"\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	environ := map[string]string{"HOME": dir, "SLURM_CONF": "/site.conf", "SLURM_JWT": "token", "SBATCH_ARRAY_INX": "1-9"}
	return NewClient(dir, Environ(func(name string) string { return environ[name] })), dir
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func TestSubmitPassesTextAsTextAndNothingElse(t *testing.T) {
	t.Setenv("VKUBELET_TOKEN", "token")
	client, dir := scripted(t, "sbatch", `printf '%s\n' "$@" >$HOME/args; env >$HOME/env; cat >$HOME/script; echo 'Welcome, user 7'; echo '42;north'`)
	request := Request{
		Name: "a/b", Script: "#!/bin/sh\n", Args: []string{"--mem=0", "$(id) x"}, WorkDir: "/w %j", Output: "/o/%j.out",
		Partition: "p", Account: "a", QOS: "q", CPUs: 2, GPUs: 1, TimeLimit: 61 * time.Second,
	}
	if id, err := client.Submit(t.Context(), request); id != "42" || err != nil {
		t.Fatalf("got %q, %v", id, err)
	}
	want := []string{
		"--parsable", "--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL", "--propagate=NONE", "--open-mode=append",
		"--output=/o/%%j.out", "--chdir=/w %j", "--job-name=a/b", "--partition=p", "--account=a", "--qos=q",
		"--cpus-per-task=2", "--time=2", "--gres=gpu:1", "/dev/stdin", "--mem=0", "$(id) x", "",
	}
	if diff := cmp.Diff(want, strings.Split(readFile(t, dir+"/args"), "\n")); diff != "" {
		t.Error(diff)
	}
	if env := readFile(t, dir+"/env"); strings.Contains(env, "token") || strings.Contains(env, "SBATCH") || !strings.Contains(env, "SLURM_CONF=/site.conf") {
		t.Errorf("sbatch had the environment\n%s", env)
	}
	if script := readFile(t, dir+"/script"); script != request.Script {
		t.Errorf("sbatch read %q", script)
	}
	if _, err := client.Submit(t.Context(), Request{Output: `/o\x`}); outcomeOf(err) != "refused" {
		t.Errorf("a backslash, which Slurm drops: %v", err)
	}
}

func outcomeOf(err error) string {
	_, refused := errors.AsType[*Refusal](err)
	switch {
	case err == nil:
		return "submitted"
	case refused:
		return "refused"
	case errors.Is(err, ErrNotSubmitted):
		return "not submitted"
	}
	return "unknown"
}

func TestSubmitTellsWhetherAJobMayExist(t *testing.T) {
	const failed = "sbatch: error: Batch job submission failed: "
	const policy = failed + "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
	client, dir := scripted(t, "sbatch", `cat $HOME/words >&2; exit 1`)
	for outcome, complaints := range map[string][]string{
		"refused": {
			failed + "Invalid account or account/partition combination specified",
			failed + "Requested node configuration is not available",
			"sbatch: error: QOSMaxWallDurationPerJobLimit\n" + policy,
			"sbatch: error: Your connection to the project timed out, try again in May\n" + failed + "Unspecified error",
			failed + "Unknown error 8888",
			"sbatch: error: lua: give a time\nsbatch: error: cli_filter plugin terminated with error",
		},
		"not submitted": {
			failed + "Unable to contact slurm controller (connect failure)",
			failed + "Slurm backup controller in standby mode",
			failed + "Required partition not available (inactive or drain)",
			"sbatch: error: Slurm temporarily unable to accept job, sleeping and retrying\n" + failed + "Resource temporarily unavailable",
			"sbatch: error: QOSMaxSubmitJobPerUserLimit\n" + policy,
			"sbatch: error: AssocGrpSubmitJobsLimit\n" + policy,
			"sbatch: error: MaxSubmitJobsPerAccount\n" + policy,
			"sbatch: error: Munge encode failed: Failed to access \"/run/munge/munge.socket.2\"\n" + failed + "Protocol authentication error",
			"sbatch: error: fetch_config: DNS SRV lookup failed\nsbatch: fatal: Could not establish a configuration source",
		},
		"unknown": {
			failed + "Socket timed out on send/recv operation",
			failed + "Unable to contact slurm controller (receive failure)",
			failed + "Zero Bytes were transmitted or received",
			failed + "Connection reset by peer",
			failed + "Unexpected message received",
			failed + "Protocol authentication error",
			"wrapper: could not write to the site's log",
		},
	} {
		for _, words := range complaints {
			if err := os.WriteFile(dir+"/words", []byte(words+"\n"), 0o600); err != nil {
				t.Fatal(err)
			}
			_, err := client.Submit(t.Context(), Request{})
			firstLine, _, _ := strings.Cut(strings.TrimPrefix(words, "sbatch: error: "), "\n")
			if outcomeOf(err) != outcome || !strings.Contains(err.Error(), firstLine) {
				t.Errorf("%q: want %s in those words, got %s: %v", words, outcome, outcomeOf(err), err)
			}
		}
	}

	for script, outcome := range map[string]string{
		"echo 7; exit 1": "submitted",
		"exit 0":         "unknown",
		"echo '" + failed + "Invalid qos specification' >&2; kill -9 $$": "unknown",
	} {
		client, _ := scripted(t, "sbatch", script)
		if _, err := client.Submit(t.Context(), Request{}); outcomeOf(err) != outcome {
			t.Errorf("%s: want %s, got %v", script, outcome, err)
		}
	}
	if _, err := NewClient(t.TempDir(), nil).Submit(t.Context(), Request{}); outcomeOf(err) != "not submitted" {
		t.Errorf("with no sbatch: %v", err)
	}

	client, dir = scripted(t, "sbatch", "echo >$HOME/started; sleep 600")
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		for ctx.Err() == nil {
			if _, err := os.Stat(dir + "/started"); err == nil {
				return
			}
			time.Sleep(time.Millisecond)
		}
	}()
	if _, err := client.Submit(ctx, Request{}); outcomeOf(err) != "unknown" {
		t.Errorf("an sbatch that hangs: %v", err)
	}
}

// The image cache ends threads in this way.
func TestCommandsOutliveTheThreadsOfOtherGoroutines(t *testing.T) {
	client, _ := scripted(t, "sbatch", "echo 7")
	go func() {
		for t.Context().Err() == nil {
			locked := make(chan struct{})
			go func() {
				runtime.LockOSThread()
				close(locked)
			}()
			<-locked
		}
	}()
	for range 100 {
		if _, err := client.Submit(t.Context(), Request{}); err != nil {
			t.Fatal(err)
		}
	}
}

// printRecords is a script that prints each record with the separator that its arguments name.
func printRecords(records ...[]string) string {
	lines := []string{`s=$(echo "$*" | grep -o '|[A-Z0-9]\{12\}|' | head -n 1); echo 'CLUSTER: north'`}
	for _, record := range records {
		lines = append(lines, fmt.Sprintf(`printf "%%s$s" '%s'; echo`, strings.Join(record, "' '")))
	}
	return strings.Join(lines, "\n")
}

func TestQueueSurvivesAnyNameAndIsNeverPartial(t *testing.T) {
	const odd = "a|b\n7|x|/shared|RUNNING|\xff"
	records := [][]string{
		{"7", odd, "/" + odd, "PENDING", "ReqNodeNotAvail, Reserved for maintenance", "", "1-02:00:00", "0", "0"},
		{"8", "old", "/w", "FAILED", "NonZeroExitCode", "n1", "UNLIMITED", "768", "0"},
		{"9", "new", "/w", "FAILED", "None", "n[1-2]", "5:00", "0:53", "1"},
	}
	client, _ := scripted(t, "squeue", printRecords(records...))
	jobs, err := client.Queue(t.Context())
	want := []Job{
		{ID: "7", Name: odd, WorkDir: "/" + odd, State: Pending, Reason: records[0][4], TimeLimit: 26 * time.Hour},
		{ID: "8", Name: "old", WorkDir: "/w", State: Failed, Reason: "NonZeroExitCode", Node: "n1", ExitCode: 3},
		{ID: "9", Name: "new", WorkDir: "/w", State: Failed, Node: "n[1-2]", TimeLimit: 5 * time.Minute, Signal: 53, Restarts: 1},
	}
	if diff := cmp.Diff(want, jobs); diff != "" || err != nil {
		t.Error(diff, err)
	}
	for _, script := range []string{
		printRecords(records[1]) + "; exit 1",
		printRecords(records[1], records[2][:4]),
		"echo 'JOBID PARTITION NAME'; echo '8 batch old'",
	} {
		client, _ := scripted(t, "squeue", script)
		if jobs, err := client.Queue(t.Context()); jobs != nil || !errors.Is(err, provider.ErrUnreachable) {
			t.Errorf("%s: got %v, %v", script, jobs, err)
		}
	}
}

func TestPastReadsTheAccountsWhereThereAreAny(t *testing.T) {
	client, _ := scripted(t, "sacct", printRecords([]string{"7", "a/b", "/w", "CANCELLED by 1000", "Priority", "None assigned", "Partition_Limit", "0:0"}))
	if jobs, err := client.Past(t.Context(), "7"); err != nil || !slices.Equal(jobs, []Job{{ID: "7", Name: "a/b", WorkDir: "/w", State: Cancelled}}) {
		t.Errorf("got %+v, %v", jobs, err)
	}
	client, _ = scripted(t, "sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
	if jobs, err := client.Past(t.Context(), "7"); jobs != nil || err != nil {
		t.Errorf("with no accounts: %v, %v", jobs, err)
	}
	client, _ = scripted(t, "sacct", "echo 'sacct: error: Problem talking to the database: Connection refused' >&2; exit 1")
	if _, err := client.Past(t.Context(), "7"); err == nil {
		t.Error("a database that is away passed for one without the job")
	}
}

func TestCancelNamesOnlyJobs(t *testing.T) {
	client, dir := scripted(t, "scancel", `echo "$@" >>$HOME/calls; echo 'scancel: error: Kill job error on job id 7: Invalid job id specified' >&2; exit 1`)
	if client.Cancel(t.Context(), "--me") == nil || client.Cancel(t.Context(), "7", "") == nil {
		t.Error("something else passed for an ID")
	}
	if err := errors.Join(client.Cancel(t.Context()), client.Cancel(t.Context(), "7", "8")); err != nil {
		t.Error(err)
	}
	if calls := readFile(t, dir+"/calls"); calls != "7 8\n" {
		t.Errorf("scancel got %q", calls)
	}
}

func TestPartitionsAddUpTheirNodes(t *testing.T) {
	client, _ := scripted(t, "sinfo", printRecords(
		[]string{"cpu*", "up", "30:00", "2-00:00:00", "10", "64", "1000", "(null)"},
		[]string{"gpu", "drain", "n/a", "infinite", "2", "8", "100", "gpu:a100:4(S:0,2),gpu:t4:1,shard:gpu:40,gpumem:no_consume:16G"},
		[]string{"cpu*", "up", "30:00", "2-00:00:00", "1", "4", "500", "gpu:2"},
	))
	got, err := client.Partitions(t.Context())
	want := Partitions{
		{Name: "cpu", Default: true, State: "up", DefaultTime: 30 * time.Minute, MaxTime: 48 * time.Hour, Nodes: 11, CPUs: 644, MemoryMiB: 10500, GPUs: 2},
		{Name: "gpu", State: "drain", Nodes: 2, CPUs: 16, MemoryMiB: 200, GPUs: 10},
	}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Error(diff, err)
	}
}

func TestEveryStateHasAnOutcome(t *testing.T) {
	outcome := func(job Job) string {
		words := map[bool]string{true: "pending"}[job.State.Pending()] + map[bool]string{true: "ended"}[job.State.Ended()]
		if failure := job.Failure(); failure != nil {
			words += " " + failure.Reason + map[bool]string{true: " disrupted"}[failure.Disrupted]
		}
		return strings.TrimSpace(words)
	}
	for want, states := range map[string]string{
		"pending":                     "PENDING CONFIGURING RESV_DEL_HOLD",
		"pending Requeued disrupted":  "REQUEUED REQUEUE_HOLD REQUEUE_FED SPECIAL_EXIT",
		"":                            "RUNNING SUSPENDED STOPPED SIGNALING RESIZING COMPLETING STAGE_OUT REVOKED",
		"ended":                       "COMPLETED",
		"ended TimeLimitExceeded":     "TIMEOUT",
		"ended DeadlineExceeded":      "DEADLINE",
		"ended OOMKilled":             "OUT_OF_MEMORY",
		"ended Cancelled":             "CANCELLED",
		"ended Preempted disrupted":   "PREEMPTED",
		"ended NodeFailure disrupted": "NODE_FAIL BOOT_FAIL",
		"JobFailed":                   "NOT_YET_INVENTED",
	} {
		for state := range strings.FieldsSeq(states) {
			if got := outcome(Job{State: State(state)}); got != want {
				t.Errorf("%s: want %q, got %q", state, want, got)
			}
		}
	}
	for job, want := range map[Job]string{
		{State: Failed, Node: "n", Reason: "NonZeroExitCode", ExitCode: 3}:           "ended",
		{State: Failed, Node: "n", Reason: "JobLaunchFailure", Signal: 9}:            "ended JobFailed",
		{State: Failed, Node: "n", Reason: "JobLaunchFailure", Signal: launchSignal}: "ended LaunchFailed",
		{State: Failed, Reason: "BadConstraints", Signal: 1}:                         "ended LaunchFailed",
		{State: Pending, Reason: "launch failed requeued held", Restarts: 1}:         "pending Requeued disrupted",
	} {
		if got := outcome(job); got != want {
			t.Errorf("%+v: want %q, got %q", job, want, got)
		}
	}
}

func TestStateFromOutput(t *testing.T) {
	const cancelled = "error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05"
	const oom = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch. Some of the step tasks have been OOM Killed.\n"
	path := filepath.Join(t.TempDir(), "out")
	for text, want := range map[string]State{
		"slurmstepd-n1: " + cancelled + " DUE TO TIME LIMIT ***\n" + oom:                           Timeout,
		strings.Repeat("noise\n", 1<<16) + "slurmstepd: " + cancelled + " DUE TO PREEMPTION ***\n": Preempted,
		"slurmstepd: " + cancelled + " DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***\n":   NodeFail,
		"slurmstepd: " + cancelled + " DUE TO JOB REQUEUE ***\n":                                   Requeued,
		"[2026-01-02T03:04:05.006] " + cancelled + " DUE to SIGNAL Terminated ***\n" + oom:         Cancelled,
		"slurmstepd: error: Exceeded job memory limit\nslurmstepd: " + cancelled + " ***\n":        OutOfMemory,
		oom: OutOfMemory,
		`level=WARN msg="a hook failed" error="slurmstepd: ` + cancelled + ` DUE TO PREEMPTION ***"` + "\n": "",
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, found := StateFromOutput(path); got != want || found != (want != "") {
			t.Errorf("%.200q: want %q, got %q", text, want, got)
		}
	}
}

func TestTimeLimitsAsPeopleTypeThem(t *testing.T) {
	for want, spellings := range map[string][]string{
		"2h":    {"2h", "2H", " 2 h ", "120m", "120", "2:00:00", "02:00:00", "120:00", "0-2", "1h 59m 1s"},
		"24h":   {"1-0", "1-00:00:00", "1d", "24:00:00"},
		"36h5m": {"1-12:05", "1d12h5m"},
		"1m":    {"30s", "0:01"},
		"":      {"", "0", "0s", "-1", "-5m", "2 hours", "1 0", "infinite", "1:2:3:4", "1-", "1.5", "9999d", "4294967295-0", "2000d2562047h"},
	} {
		for _, text := range spellings {
			var limit TimeLimit
			if err := limit.UnmarshalText([]byte(text)); (err != nil) != (want == "") || err == nil && limit.String() != want {
				t.Errorf("%q: want %q, got %s, %v", text, want, limit, err)
			}
		}
	}
}
