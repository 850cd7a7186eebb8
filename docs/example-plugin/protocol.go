//go:build unix

package main

import (
	"cmp"
	"time"
)

// These are the parts of the protocol that this plugin uses. Go matches the names of
// a request in any letter case; on the wire, a pod is a whole Kubernetes Pod.

type pod struct {
	Metadata struct {
		Name, Namespace, UID       string
		DeletionGracePeriodSeconds int
	}
	Spec struct{ InitContainers, Containers []container }
}

type container struct {
	Name          string
	Command, Args []string
	Env           []struct{ Name, Value string }
}

type createRequest struct {
	Pod       pod
	Container []struct {
		ConfigMaps, ProjectedVolumeMaps []configMap
		Secrets                         []secret
	}
}

type objectMeta struct {
	Name        string
	Annotations map[string]string
}

// ownName is the name that the pod's author knows, as the agent may send copies under others.
func (m objectMeta) ownName() string {
	return cmp.Or(m.Annotations["virtual-kubelet.io/copy-of"], m.Name)
}

type configMap struct {
	Metadata   objectMeta
	Data       map[string]string
	BinaryData map[string][]byte
}

type secret struct {
	Metadata objectMeta
	Data     map[string][]byte
}

type createReply struct{ PodUID, PodJID string }

type logRequest struct {
	PodUID, ContainerName string
	Opts                  struct {
		Tail             int
		Follow, Previous bool
	}
}

type podStatus struct {
	Name           string            `json:"name"`
	Namespace      string            `json:"namespace"`
	UID            string            `json:"UID"`
	JID            string            `json:"JID"`
	InitContainers []containerStatus `json:"initContainers"`
	Containers     []containerStatus `json:"containers"`
}

type containerStatus struct {
	Name  string         `json:"name"`
	Ready bool           `json:"ready"`
	State containerState `json:"state"`
}

// containerState has exactly one member.
type containerState struct {
	Waiting    *struct{}   `json:"waiting,omitempty"`
	Running    *running    `json:"running,omitempty"`
	Terminated *terminated `json:"terminated,omitempty"`
}

type running struct {
	StartedAt time.Time `json:"startedAt"`
}

type terminated struct {
	ExitCode   int       `json:"exitCode"`
	Message    string    `json:"message,omitempty"`
	StartedAt  time.Time `json:"startedAt"`
	FinishedAt time.Time `json:"finishedAt"`
}
