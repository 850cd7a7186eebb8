package supervisor

import (
	"bytes"
	"io"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// The kubelet's limits on termination messages.
const (
	messageBytes    = 4 << 10
	podMessageBytes = 12 << 10
	messageLogLines = 80
	messageLogBytes = 2 << 10
)

func (w *podWorker) terminationMessage(ctr PodContainer, r *containerRun, file string, exitCode int32) string {
	message, err := readTail(file, messageBytes)
	if err != nil {
		w.log.Warn("cannot read the termination message", "container", ctr.Name, "error", err)
	}
	if len(message) == 0 && exitCode != 0 && ctr.TerminationMessagePolicy == v1.TerminationMessageFallbackToLogsOnError {
		tail := lastBytes{limit: messageLogBytes}
		options := provider.LogOptions{TailLines: new(int64(messageLogLines))}
		if err := crilog.Read(w.supervisor.lifetime, w.supervisor.logPath(w.checkpoint.Pod, ctr.Name, r.Attempt), options, nil, &tail); err != nil {
			w.log.Warn("cannot read the log for the termination message", "container", ctr.Name, "error", err)
		}
		message = tail.data
	}
	message = message[:min(len(message), podMessageBytes/containerCount(w.checkpoint.Pod))]
	return strings.ToValidUTF8(string(message), "\uFFFD")
}

func readTail(path string, limit int64) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.NewSectionReader(file, max(0, info.Size()-limit), limit))
}

// lastBytes is a writer that keeps only the end of what it is given.
type lastBytes struct {
	data  []byte
	limit int
}

func (l *lastBytes) Write(p []byte) (int, error) {
	l.data = append(l.data, p...)
	if extra := len(l.data) - l.limit; extra > 0 {
		l.data = bytes.Clone(l.data[extra:])
	}
	return len(p), nil
}
