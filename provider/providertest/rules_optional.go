package providertest

import (
	"context"
	"errors"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func logsAreServed(s suite) {
	if _, ok := s.agent.Provider.(provider.LogReader); !ok {
		s.Skip("the provider is no LogReader")
	}
	spec := s.pod(v1.RestartPolicyNever, `echo one; echo "$WORD"`)
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "WORD", Value: "two"}}
	pod := s.agent.Start(spec)
	pod.AwaitFinished()
	for _, c := range []struct {
		rule string
		opts provider.LogOptions
		want string
	}{
		{"a finished pod must keep its whole log", provider.LogOptions{}, "one\ntwo\n"},
		{"Follow must end with the run", provider.LogOptions{Follow: true}, "one\ntwo\n"},
		{"TailLines must keep the last lines", provider.LogOptions{TailLines: new(int64(1))}, "two\n"},
		{"TailLines of zero must keep none", provider.LogOptions{TailLines: new(int64(0))}, ""},
		{"LimitBytes must end the output", provider.LogOptions{LimitBytes: 2}, "on"},
	} {
		if got, err := pod.Logs("main", c.opts); err != nil || got != c.want {
			s.Errorf("%s: want %q, got %q and error %v", c.rule, c.want, got, err)
		}
	}
	if _, err := pod.Logs("main", provider.LogOptions{Previous: true}); !errors.Is(err, provider.ErrNotFound) {
		s.Errorf("the log of a run that never was must be ErrNotFound, got %v", err)
	}
	pod.Remove()
	if _, err := pod.Logs("main", provider.LogOptions{}); !errors.Is(err, provider.ErrNotFound) {
		s.Errorf("the log of a removed pod must be ErrNotFound, got %v", err)
	}
}

func execIsServed(s suite) {
	executor, ok := s.agent.Provider.(provider.Executor)
	if !ok {
		s.Skip("the provider is no Executor")
	}
	spec := s.server()
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "WORD", Value: "env"}}
	pod := s.ready(spec)
	ctx, cancel := context.WithTimeout(s.Context(), waitTimeout)
	defer cancel()

	var stdout, stderr strings.Builder
	err := executor.Exec(ctx, pod.Ref("main"), []string{"sh", "-c", `read line; echo "$line"; echo "$WORD" >&2; exit 5`},
		provider.Streams{Stdin: strings.NewReader("input\n"), Stdout: &stdout, Stderr: &stderr})
	if errors.Is(err, errors.ErrUnsupported) {
		s.Skip("the provider's runtime has no exec")
	}
	if exit, ok := errors.AsType[*provider.ExitError](err); !ok || exit.Code != 5 {
		s.Errorf("Exec must return the exit code 5 as an *ExitError, got %v", err)
	}
	if stdout.String() != "input\n" || stderr.String() != "env\n" {
		s.Errorf("Exec must join all three streams, in the container's environment: got stdout %q and stderr %q", &stdout, &stderr)
	}

	succeed := []string{"sh", "-c", "exit 0"}
	if err := executor.Exec(ctx, pod.Ref("main"), succeed, provider.Streams{}); err != nil {
		s.Errorf("Exec must work with no streams, got %v", err)
	}
	if err := executor.Exec(ctx, provider.ContainerRef{Pod: "unknown", Name: "main"}, succeed, provider.Streams{}); !errors.Is(err, provider.ErrNotFound) {
		s.Errorf("Exec in an unknown pod must be ErrNotFound, got %v", err)
	}
	pod.Stop(0)
	pod.AwaitFinished()
	if err := executor.Exec(ctx, pod.Ref("main"), succeed, provider.Streams{}); !errors.Is(err, provider.ErrNotRunning) {
		s.Errorf("Exec in a stopped container must be ErrNotRunning, got %v", err)
	}
}
