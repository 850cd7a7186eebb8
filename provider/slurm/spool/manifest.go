package spool

import (
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// Manifest is all that a job needs to run its pod. The agent leaves the latest one in the
// job's folder, and sends it over the link. It holds the values of Secrets.
type Manifest struct {
	// Revision grows with each change, across restarts of the agent too.
	Revision int64 `json:"revision"`
	// SentAt is set on the link only. By it the job reads the times below, if the two hosts' clocks differ.
	SentAt time.Time `json:"sentAt,omitzero"`
	// Key authenticates both ends of this job's link.
	Key  []byte  `json:"key"`
	Site Site    `json:"site"`
	Pod  *v1.Pod `json:"pod"`
	// Binary is the copy of this program that the job runs, which later agents must keep.
	Binary string `json:"binary,omitempty"`

	// Containers has every kind of container, by name.
	Containers map[string]Container `json:"containers"`
	// Volumes has the mounted volumes whose files come from the cluster, by name.
	Volumes map[string]Volume `json:"volumes,omitempty"`
	// PodIPToken stands for the pod's address in each Env, as only the job learns it.
	PodIPToken string `json:"podIPToken"`
	// Exports is nil unless the node lets its pods reach the cluster's Services.
	Exports *Exports `json:"exports,omitempty"`

	// TimeLimit is the job's, counted from its start. Zero means none.
	TimeLimit time.Duration `json:"timeLimit,omitempty"`
	// KillWait is the site's time between Slurm's SIGTERM and its SIGKILL. Nil means that it is not known.
	KillWait *time.Duration `json:"killWait,omitempty"`
	// Deadline is when activeDeadlineSeconds runs out, for a job whose agent is away then.
	Deadline time.Time `json:"deadline,omitzero"`
	// StopBy, once set, tells the job to stop the pod: gracefully until then, and by force after.
	StopBy time.Time `json:"stopBy,omitzero"`
}

// Site holds the operator's settings that apply on the compute node.
type Site struct {
	// Path is where Apptainer and the network's programs are looked for.
	Path string `json:"path"`
	// HostNetwork puts the pod on the compute node's network, whatever its spec says.
	HostNetwork bool `json:"hostNetwork,omitempty"`
	// ScratchDir is empty for the job's TMPDIR.
	ScratchDir       string   `json:"scratchDir,omitempty"`
	AllowedHostPaths []string `json:"allowedHostPaths,omitempty"`
	// PrivatePaths are the agent's folders and credentials, with which no hostPath may overlap.
	PrivatePaths  []string `json:"privatePaths,omitempty"`
	ClusterDomain string   `json:"clusterDomain"`

	LogMaxSize  int64         `json:"logMaxSize"`
	LogMaxFiles int           `json:"logMaxFiles"`
	MaxBackOff  time.Duration `json:"maxBackOff"`
}

// Container is what one container starts from.
type Container struct {
	// Image is nil while it is being pulled, or cannot be.
	Image *Image `json:"image,omitempty"`
	// Env is nil while it cannot be resolved.
	Env *provider.Env `json:"env,omitempty"`
	// Waiting says why either is nil.
	Waiting *v1.ContainerStateWaiting `json:"waiting,omitempty"`
}

// Image is one in the shared folder's cache.
type Image struct {
	// Name is as the pod's spec gave it.
	Name string `json:"name"`
	// ID is repository@digest, as a container's status shows it.
	ID string `json:"id"`
	// File is the absolute path of what Apptainer runs.
	File string `json:"file"`

	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	Env        []string `json:"env,omitempty"`
	WorkingDir string   `json:"workingDir,omitempty"`
	User       string   `json:"user,omitempty"`
	StopSignal string   `json:"stopSignal,omitempty"`
	// Volumes are the paths of its VOLUME lines.
	Volumes []string `json:"volumes,omitempty"`
	// Passwd and Group are the image's files of those names in /etc. A container's user
	// must be known before Apptainer mounts the image.
	Passwd string `json:"passwd,omitempty"`
	Group  string `json:"group,omitempty"`
}

// Exports are the Services that the pod may reach through the agent.
type Exports struct {
	Services []Service `json:"services,omitempty"`
}

// Service is an exported one, with its TCP ports.
type Service struct {
	Namespace  string        `json:"namespace"`
	Name       string        `json:"name"`
	ClusterIPs []string      `json:"clusterIPs"`
	Ports      []ServicePort `json:"ports"`
}

// ServicePort has no name if it is its Service's only one.
type ServicePort struct {
	Name string `json:"name,omitempty"`
	Port int32  `json:"port"`
}

// Volume is the content of a ConfigMap, Secret, downward API or projected volume.
type Volume struct {
	Files []provider.File `json:"files,omitempty"`
	// Error says why the files have never been read.
	Error string `json:"error,omitempty"`
}
