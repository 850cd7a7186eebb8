package providertest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/mock"
)

// alteredMock is the mock provider with each of these methods replaced, if it is set.
type alteredMock struct {
	provider.Provider
	check      func(*v1.Pod) error
	beforeSync func(context.Context, *v1.Pod, provider.Inputs) error
}

func (m alteredMock) open(ctx context.Context, host provider.Host) (_ provider.Provider, err error) {
	m.Provider, err = mock.Open(ctx, host)
	return m, err
}

func (m alteredMock) Check(pod *v1.Pod) error {
	if m.check != nil {
		return m.check(pod)
	}
	return m.Provider.Check(pod)
}

func (m alteredMock) Sync(ctx context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	if m.beforeSync != nil {
		if err := m.beforeSync(ctx, pod, in); err != nil {
			return provider.Status{}, err
		}
	}
	// The mock ends a pod that may end at once, whatever its command.
	if strings.Contains(pod.Spec.Containers[0].Command[2], "sleep 600") {
		pod = pod.DeepCopy()
		pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	}
	return m.Provider.Sync(ctx, pod, in)
}

func TestBatchBackendMayRefuseRestartsAndSecondContainers(t *testing.T) {
	Run(t, alteredMock{check: func(pod *v1.Pod) error {
		if len(pod.Spec.Containers) > 1 || pod.Spec.RestartPolicy != v1.RestartPolicyNever {
			return &provider.Rejection{Reason: provider.ReasonUnsupportedField, Message: "a job is one command, run once"}
		}
		return nil
	}}.open, Options{NeverAdopts: true})
}

func TestSyncMayReturnTheErrorOfItsInputs(t *testing.T) {
	stopEndsPendingPod(suite{T: t, agent: NewAgent(t, alteredMock{beforeSync: func(ctx context.Context, pod *v1.Pod, in provider.Inputs) error {
		_, err := in.Env(ctx, &pod.Spec.Containers[0], provider.EnvFacts{})
		return err
	}}.open)})
}

// failureLog keeps failures from the test.
type failureLog struct {
	*testing.T
	text strings.Builder
}

func (l *failureLog) Errorf(format string, args ...any) { fmt.Fprintf(&l.text, format, args...) }

func (l *failureLog) Fatalf(format string, args ...any) {
	l.Errorf(format, args...)
	runtime.Goexit()
}

func TestSyncThatBlocksIsNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		failures := &failureLog{T: t}
		agent := NewAgent(failures, alteredMock{beforeSync: func(context.Context, *v1.Pod, provider.Inputs) error {
			time.Sleep(time.Minute)
			return nil
		}}.open)
		var test sync.WaitGroup
		test.Go(func() { agent.Start(NewPod("pod", v1.RestartPolicyAlways, Shell("main", "busybox", serveScript))) })
		test.Wait()
		time.Sleep(time.Hour)
		if got := failures.text.String(); !strings.Contains(got, "Sync must be prompt") {
			t.Errorf("got the failures %q", got)
		}
	})
}

func TestBinaryThatIsRunAsACommandRunsNoProvider(t *testing.T) {
	const marker = "PROVIDERTEST_CHILD"
	if os.Getenv(marker) != "" {
		return
	}
	child := exec.Command(os.Args[0], "keeper")
	child.Env = append(os.Environ(), marker+"=1")
	out, err := child.CombinedOutput()
	if _, exited := errors.AsType[*exec.ExitError](err); !exited || !strings.Contains(string(out), "call providertest.Main") {
		t.Errorf("got error %v and output %q", err, out)
	}
}
