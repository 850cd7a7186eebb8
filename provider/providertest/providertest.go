// Package providertest tests a provider with no cluster. [Run] checks the rules of the
// contract in package provider, and each failure names the rule that was broken. [Agent]
// stands in for the agent in a provider's own tests.
package providertest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/caarlos0/env/v10"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// Options says how a provider differs from others.
type Options struct {
	// Image is that of every container. Where commands run, it has sh and sleep.
	Image string
	// Runs says that commands really execute.
	Runs bool
	// Durable says that List still has the pods after the provider is reopened.
	Durable bool
	// NeverAdopts says that containers end with the provider's program, as its own
	// child processes may, so that a reopened provider has none to adopt.
	NeverAdopts bool
	// NeverRestarts says that a container runs once, whatever the restart policy.
	NeverRestarts bool
	// Cancels says that Stop only cancels the work: the backend chooses the signals
	// and their times, and may keep no exit code.
	Cancels bool
	// KeyedByName says that the backend holds one pod of a name, so that a pod starts
	// only once the earlier one of its name has ended.
	KeyedByName bool
}

// Run checks each rule of the contract in a subtest, on a provider of its own.
//
// Its pods set a command and variables. They have init containers, a second container
// or a restart policy other than Never only if Check accepts that.
func Run(t *testing.T, open provider.Open, opts Options) {
	t.Helper()
	opts.Image = cmp.Or(opts.Image, "busybox")
	for _, rule := range []struct {
		name      string
		check     func(suite)
		needsRuns bool
	}{
		{"NodeIsDescribed", nodeIsDescribed, false},
		{"CheckRefusesWithARejection", checkRefusesWithARejection, false},
		{"PodStarts", podStarts, false},
		{"SyncIsIdempotent", syncIsIdempotent, false},
		{"InitContainersComeFirst", initContainersComeFirst, false},
		{"PodCompletes", podCompletes, false},
		{"ExitCodeIsReported", exitCodeIsReported, true},
		{"SameNameSharesNothing", sameNameSharesNothing, false},
		{"StopEndsRunningPod", stopEndsRunningPod, false},
		{"StopEndsPendingPod", stopEndsPendingPod, false},
		{"StopEndsInitialisingPod", stopEndsInitialisingPod, true},
		{"StopEndsCrashLoopingPod", stopEndsCrashLoopingPod, true},
		{"StopKeepsFinishedPodAsItIs", stopKeepsFinishedPod, false},
		{"StopFinishesUnknownPodAtOnce", stopFinishesUnknownPod, false},
		{"StopNeedsOnlyTheUID", stopNeedsOnlyTheUID, false},
		{"EarlierDeadlineWins", earlierDeadlineWins, true},
		{"RemoveIsIdempotentAndUnlists", removeIsIdempotent, false},
		{"ReopeningAdopts", reopeningAdopts, false},
		{"ReopeningReportsMissedExit", reopeningReportsMissedExit, true},
		{"Logs", logsAreServed, true},
		{"Exec", execIsServed, true},
		{"DialPod", dialPodReachesItsAddress, true},
	} {
		t.Run(rule.name, func(t *testing.T) {
			if rule.needsRuns && !opts.Runs {
				t.Skip("the provider runs no commands")
			}
			rule.check(suite{T: t, Options: opts, agent: NewAgent(t, open)})
		})
	}
}

// suite has what the check of one rule needs.
type suite struct {
	*testing.T
	Options
	agent *Agent
}

// serveScript runs until it is asked to stop.
const serveScript = `trap 'exit 0' TERM; sleep 600 & wait`

// pod has the policy Never if the provider refuses the given one.
func (s suite) pod(policy v1.RestartPolicy, script string) *v1.Pod {
	spec := NewPod("pod", policy, Shell("main", s.Image, script))
	if s.refusal(spec) != nil {
		spec.Spec.RestartPolicy = v1.RestartPolicyNever
	}
	return spec
}

func (s suite) refusal(spec *v1.Pod) error {
	return s.agent.Provider.Check(withDefaults(spec, s.agent.Host))
}

func (s suite) server() *v1.Pod { return s.pod(v1.RestartPolicyAlways, serveScript) }

// skipIfRefused is for a rule about a field that a provider need not support.
func (s suite) skipIfRefused(spec *v1.Pod) {
	s.Helper()
	if rejection, ok := errors.AsType[*provider.Rejection](s.refusal(spec)); ok {
		s.Skipf("the provider refuses such a pod: %v", rejection)
	}
}

func (s suite) skipIfNeverAdopts() {
	s.Helper()
	if s.NeverAdopts {
		s.Skip("the provider's containers end with its program")
	}
}

// ready starts the pod and waits for it.
func (s suite) ready(spec *v1.Pod) *Pod {
	s.Helper()
	pod := s.agent.Start(spec)
	pod.AwaitReady()
	return pod
}

// wantExit checks the end of a pod with one container.
func (s suite) wantExit(rule string, status provider.Status, phase v1.PodPhase, code int32) {
	s.Helper()
	if status.Phase != phase || len(status.Containers) != 1 ||
		status.Containers[0].State.Terminated == nil || status.Containers[0].State.Terminated.ExitCode != code {
		s.Errorf("%s: want phase %s and exit code %d, got %s", rule, phase, code, describe(status))
	}
}

// wantSameRun checks that a pod's one container has been running all along.
func (s suite) wantSameRun(rule string, before, after provider.Status) {
	s.Helper()
	if len(after.Containers) == 1 && after.Phase == v1.PodRunning && slices.Equal(before.PodIPs, after.PodIPs) {
		was, is := before.Containers[0], after.Containers[0]
		if was.State.Running != nil && is.State.Running != nil && is.State.Running.StartedAt.Unix() == was.State.Running.StartedAt.Unix() &&
			is.ContainerID == was.ContainerID && is.RestartCount == was.RestartCount && is.Ready {
			return
		}
	}
	s.Errorf("%s: want the same IPs, container ID, start time, restart count and readiness\nbefore: %s\nafter:  %s",
		rule, describe(before), describe(after))
}

// Main is the TestMain of a provider that has hidden commands, such as the keeper.
// The provider runs them through the test binary, and Main then runs the command in place of the tests.
func Main(m *testing.M, kind provider.Kind) {
	for _, command := range kind.Commands {
		if len(os.Args) > 1 && os.Args[1] == command.Name {
			os.Exit(command.Run(os.Args[2:], func() (string, error) { return "", errors.New("a test has no default state directory") }))
		}
	}
	os.Exit(m.Run())
}

// exitIfRunAsCommand ends a test binary that a provider has started as a hidden command.
// Its tests would each start the command again, and the processes would multiply without end.
func exitIfRunAsCommand() {
	if len(os.Args) > 1 && !strings.HasPrefix(os.Args[1], "-") {
		fmt.Fprintf(os.Stderr, "the test binary lacks the command %q: list it in the Kind's Commands, and call providertest.Main from TestMain\n", os.Args[1])
		os.Exit(2)
	}
}

// Opener opens the provider as the agent does: its settings are read from the NAME=value
// entries and their defaults, completed and checked. The test's own environment is not read.
func Opener(kind provider.Kind, environ ...string) provider.Open {
	return func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		settings := kind.Settings()
		loader := setting.NewLoader(env.ToMap(environ))
		if _, err := loader.Declare("", settings); err != nil {
			return nil, err
		}
		loader.Parse()
		for _, variable := range loader.Variables {
			if variable.Missing() {
				loader.Refuse(variable.Name, "it is required")
			}
		}
		if completer, ok := settings.(provider.Completer); ok {
			completer.Complete(provider.AgentSettings{
				StateDir:       host.StateDir,
				ClusterDomain:  "cluster.local",
				LoadKubeconfig: func(path string) (*rest.Config, error) { return clientcmd.BuildConfigFromFlags("", path) },
			}, loader)
		}
		if mistakes := loader.Mistakes(); len(mistakes) > 0 {
			return nil, errors.New(strings.Join(mistakes, "\n"))
		}
		if checker, ok := settings.(provider.HostChecker); ok {
			if err := checker.CheckHost(); err != nil {
				return nil, err
			}
		}
		return settings.Open(ctx, host)
	}
}
