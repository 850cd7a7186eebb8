package local

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
)

// maxLineBytes is the longest line that is kept whole when logs are merged or prefixed.
const maxLineBytes = 1 << 20

func logsCommand() Command {
	return Command{
		Name: "logs", Summary: "print a container's log", usage: "POD [CONTAINER] [flags]", takesPod: true,
		details: "It asks the agent on this host, and needs no API server. With no -n, the pod may be in any namespace.",
		define: func(flags *pflag.FlagSet) action {
			a := new(logsAction)
			a.define(flags)
			flags.BoolVarP(&a.follow, "follow", "f", false, "go on until the container ends")
			flags.BoolVarP(&a.previous, "previous", "p", false, "print the log of the container's previous run")
			flags.Int64Var(&a.tail, "tail", -1, "print only this many of the last lines, or all with -1")
			flags.DurationVar(&a.since, "since", 0, "print only the lines of the last 5s, 2m or 3h")
			flags.StringVar(&a.sinceTime, "since-time", "", "print only the lines from this time on, such as 2026-01-02T15:04:05Z")
			flags.BoolVar(&a.timestamps, "timestamps", false, "start each line with its time")
			flags.Int64Var(&a.limitBytes, "limit-bytes", 0, "stop after this many bytes")
			flags.BoolVar(&a.allContainers, "all-containers", false, "print the logs of all the pod's containers")
			flags.BoolVar(&a.prefix, "prefix", false, "start each line with its pod and container")
			return a
		},
	}
}

type logsAction struct {
	target
	follow, previous, timestamps, allContainers, prefix bool
	tail, limitBytes                                    int64
	since                                               time.Duration
	sinceTime                                           string

	// writing keeps the lines of several containers apart.
	writing sync.Mutex
}

func (a *logsAction) run(ctx context.Context, s *Session, args []string) error {
	switch {
	case len(args) == 0 || len(args) > 2:
		return usagef("logs takes a pod's name, and perhaps a container's")
	case len(args) == 2 && a.container != "":
		return usagef("name the container with -c or as the second argument, not both")
	case len(args) == 2:
		a.container = args[1]
	}
	query, err := a.query()
	if err != nil {
		return err
	}
	pod, err := a.findPod(ctx, s, args[0])
	if err != nil {
		return err
	}
	containers := containerNames(pod)
	if !a.allContainers {
		chosen, err := a.chooseContainer(pod, s.Stderr)
		if err != nil {
			return err
		}
		containers = []string{chosen}
	}

	// A container that has no log yet does not keep the others from showing theirs.
	var group errgroup.Group
	if !a.follow {
		group.SetLimit(1)
	}
	for _, container := range containers {
		group.Go(func() error {
			if err := a.copyLog(ctx, s, pod, container, query); err != nil {
				a.writing.Lock()
				defer a.writing.Unlock()
				s.complain(err)
				return exitCode(exitFailure)
			}
			return nil
		})
	}
	return group.Wait()
}

// query checks the flags, and gives them as the kubelet API's parameters.
func (a *logsAction) query() (url.Values, error) {
	switch {
	case a.allContainers && a.container != "":
		return nil, usagef("give --all-containers or a container's name, not both")
	case a.since != 0 && a.sinceTime != "":
		return nil, usagef("give --since or --since-time, not both")
	case a.since < 0:
		return nil, usagef("--since must be greater than 0")
	case a.limitBytes < 0:
		return nil, usagef("--limit-bytes must be greater than 0")
	case a.tail < -1:
		return nil, usagef("--tail must be -1 or more")
	}
	query := url.Values{}
	query.Set("follow", strconv.FormatBool(a.follow))
	query.Set("previous", strconv.FormatBool(a.previous))
	query.Set("timestamps", strconv.FormatBool(a.timestamps))
	if a.tail >= 0 {
		query.Set("tailLines", fmt.Sprint(a.tail))
	}
	if a.limitBytes > 0 {
		query.Set("limitBytes", fmt.Sprint(a.limitBytes))
	}
	if a.since > 0 {
		query.Set("sinceSeconds", fmt.Sprint(int64(math.Ceil(a.since.Seconds()))))
	}
	if a.sinceTime != "" {
		if _, err := time.Parse(time.RFC3339, a.sinceTime); err != nil {
			return nil, usagef("--since-time must be a time such as 2026-01-02T15:04:05Z, not %q", a.sinceTime)
		}
		query.Set("sinceTime", a.sinceTime)
	}
	return query, nil
}

func (a *logsAction) copyLog(ctx context.Context, s *Session, pod *v1.Pod, container string, query url.Values) error {
	log, err := s.open(ctx, http.MethodGet, agentURL(path.Join("/containerLogs", pod.Namespace, pod.Name, container), query), nil, answerTimeout)
	if err != nil {
		return err
	}
	defer log.Close()
	switch {
	case a.prefix:
		err = a.copyLines(s.Stdout, log, fmt.Sprintf("[pod/%s/%s] ", pod.Name, container))
	case a.allContainers:
		err = a.copyLines(s.Stdout, log, "")
	default:
		_, err = io.Copy(s.Stdout, log)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("the agent broke off the log of container %q", container)
	}
	return err
}

func (a *logsAction) copyLines(w io.Writer, log io.Reader, prefix string) error {
	lines := bufio.NewReaderSize(log, maxLineBytes)
	start := prefix
	for {
		line, readErr := lines.ReadSlice('\n')
		if len(line) > 0 {
			a.writing.Lock()
			_, err := w.Write(append([]byte(start), line...))
			a.writing.Unlock()
			if err != nil {
				return err
			}
		}
		switch {
		case readErr == nil:
			start = prefix
		case errors.Is(readErr, bufio.ErrBufferFull):
			start = ""
		case errors.Is(readErr, io.EOF):
			return nil
		default:
			return readErr
		}
	}
}

func (a *logsAction) suggest(ctx context.Context, s *Session, flag string, args []string) []string {
	if flag == "" && len(args) == 1 && a.container == "" {
		flag = "container"
	}
	return a.target.suggest(ctx, s, flag, args)
}
