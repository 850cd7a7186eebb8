package plugin

import (
	"bytes"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// The messages of interLink's plugin protocol. Lists and maps in a request are never
// null or left out, which some plugins cannot read.

type createRequest struct {
	Pod        *v1.Pod          `json:"pod"`
	Containers []containerFiles `json:"container"`
	// token is not sent, but kept for the warning before it expires.
	token tokenLife
}

// containerFiles is the content of the volumes that one container mounts.
type containerFiles struct {
	Name       string      `json:"name"`
	ConfigMaps []configMap `json:"configMaps"`
	Projected  []configMap `json:"projectedvolumemaps"`
	Secrets    []secret    `json:"secrets"`
	// EmptyDirs stays empty: plugins take them from the pod.
	EmptyDirs []string `json:"emptyDirs"`
}

type configMap struct {
	Metadata   metav1.ObjectMeta `json:"metadata"`
	Data       map[string]string `json:"data"`
	BinaryData map[string][]byte `json:"binaryData,omitempty"`
}

type secret struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Data     map[string][]byte `json:"data"`
}

type createReply struct {
	UID   types.UID `json:"PodUID"`
	JobID jobID     `json:"PodJID"`
}

type logRequest struct {
	Namespace     string
	PodUID        types.UID
	PodName       string
	ContainerName string
	Opts          logOptions
}

type logOptions struct {
	// Tail of zero means all.
	Tail int64
	// Plugins in Go read Bytes, and those in Python LimitBytes.
	Bytes, LimitBytes            int64
	Timestamps, Follow, Previous bool
	SinceSeconds                 int64
	SinceTime                    time.Time `json:",omitzero"`
}

type pingReply struct {
	Resources struct {
		CPU, Memory, Pods string
		Accelerators      []struct{ ResourceType, Available string }
	}
	Taints []struct{ Key, Effect string }
}

func parsePing(body []byte) pingReply {
	var reply pingReply
	if len(body) > maxReply || json.Unmarshal(body, &reply) != nil {
		return pingReply{}
	}
	return reply
}

// podReport is an entry of the answer to /status, with only the fields that are used.
type podReport struct {
	UID                        types.UID
	JobID                      jobID `json:"JID"`
	Containers, InitContainers []containerReport
}

type containerReport struct {
	Name string
	// Ready is nil from plugins that have no such field.
	Ready *bool
	State stateReport
}

type stateReport struct {
	Waiting    *waitReport
	Running    *struct{ StartedAt timestamp }
	Terminated *exitReport
}

type waitReport struct{ Reason, Message string }

type exitReport struct {
	// ExitCode is nil for a job that HTCondor removed.
	ExitCode              *int32
	Reason, Message       string
	StartedAt, FinishedAt timestamp
}

func (e *exitReport) isZero() bool { return e.ExitCode != nil && *e.ExitCode == 0 }

func (c containerReport) hasState() bool {
	return c.State.Waiting != nil || c.State.Running != nil || c.State.Terminated != nil
}

// hasJob is false for the blank entry that the Slurm plugin gives of a pod that it does not know.
func (r podReport) hasJob() bool {
	return r.JobID != "" || slices.ContainsFunc(r.Containers, containerReport.hasState) ||
		slices.ContainsFunc(r.InitContainers, containerReport.hasState)
}

var errNoList = errors.New("the plugin's answer to /status is not a list in JSON")

// parseReports passes on the entries that can be read, and skips the others.
func parseReports(body []byte, each func(podReport)) error {
	if !json.Valid(body) {
		return errNoList
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	// Go's empty list is null.
	if first, err := decoder.Token(); err != nil || (first != json.Delim('[') && first != nil) {
		return errNoList
	}
	for decoder.More() {
		var entry json.RawMessage
		if decoder.Decode(&entry) != nil {
			return errNoList
		}
		var report podReport
		if len(entry) <= maxReply && json.Unmarshal(entry, &report) == nil && report.UID != "" {
			each(report)
		}
	}
	return nil
}

// jobID is a string or a number, and empty unless it is short and in printable ASCII.
type jobID string

const maxJobID = 128

func (id *jobID) UnmarshalJSON(data []byte) error {
	var text string
	var number json.Number
	if json.Unmarshal(data, &text) != nil && json.Unmarshal(data, &number) == nil {
		text = number.String()
	}
	text = strings.TrimSpace(text)
	if len(text) <= maxJobID && !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		*id = jobID(text)
	}
	return nil
}

// timestamp is zero if it is left out, and the epoch if it is null or cannot be read: a bad time is no reason to miss an exit.
type timestamp time.Time

func (t *timestamp) UnmarshalJSON(data []byte) error {
	var parsed time.Time
	if parsed.UnmarshalJSON(data) != nil || string(data) == "null" {
		parsed = time.Unix(0, 0)
	}
	*t = timestamp(parsed)
	return nil
}

func (t timestamp) given() bool { return !time.Time(t).IsZero() }

func (t timestamp) plausible() bool {
	const slack = 24 * time.Hour
	return time.Time(t).After(time.Unix(0, 0).Add(slack)) && time.Until(time.Time(t)) < slack
}

// or returns the time if it is plausible, and else the fallback.
func (t timestamp) or(fallback metav1.Time) metav1.Time {
	if t.plausible() {
		return metav1.NewTime(time.Time(t).UTC()).Rfc3339Copy()
	}
	return fallback
}
