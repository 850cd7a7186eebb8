package provider

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
)

// Inputs resolves what one pod takes from the cluster. Its methods may wait for
// the API server, so call them outside Sync; they are safe for concurrent use.
// An error is never final: let the pod wait, with the error's text as the reason.
// That text holds no Secret's value.
type Inputs interface {
	// Env returns the container's variables and its expanded command. Call it at
	// each start of the container.
	Env(ctx context.Context, container *v1.Container, facts EnvFacts) (Env, error)

	// Files returns the content of a ConfigMap, Secret, downward API or projected
	// volume, sorted by path.
	Files(ctx context.Context, volume *v1.Volume) ([]File, error)

	// ConfigMap and Secret return one that the pod names, or nil if it does not exist,
	// for a backend that resolves references itself. Only the name, the data and a
	// Secret's type are set. After the first call they answer from a watch.
	ConfigMap(ctx context.Context, name string) (*v1.ConfigMap, error)
	Secret(ctx context.Context, name string) (*v1.Secret, error)

	// ServiceEnv returns the part of Env that describes Services and the API server,
	// sorted by name. It never blocks.
	ServiceEnv() ([]EnvVar, error)

	// Field returns the value of a fieldRef, such as metadata.name. It never blocks.
	Field(path string) (string, error)

	// FilesVersion changes when Files, ConfigMap or Secret may answer differently: a
	// source or the pod's metadata changed, or a token is due. A Sync follows each
	// change. It never blocks.
	FilesVersion() uint64

	// PullSecrets returns the pod's imagePullSecrets, in order. One that cannot be
	// read is left out, and reported in an event.
	PullSecrets(ctx context.Context) []*v1.Secret

	// Claim returns the PersistentVolume bound to a persistentVolumeClaim or generic
	// ephemeral volume, if this node may use it. No Sync follows a change: retry.
	// An in-tree volume that CSI migration covers comes in its CSI form.
	Claim(ctx context.Context, volume *v1.Volume) (*v1.PersistentVolume, error)

	// ClusterDNS returns the addresses of the cluster's DNS Service in kube-system,
	// if there is one. It never blocks.
	ClusterDNS() []string

	// LastKnown reports whether the answers come from what the agent kept on disk, because the
	// API server is away. The pod should then do without the network: it keeps the images that it
	// had, whatever the pull policy. A later Sync brings other Inputs. It never blocks.
	LastKnown() bool
}

// EnvFacts is what only the provider knows of a container's environment.
type EnvFacts struct {
	PodIPs []string
	// Vars come first: $(NAME) can refer to them, and the pod cannot change them.
	Vars []EnvVar
	// Defaults are a device plugin's variables, which yield to all others. As under the kubelet,
	// the command and a subPathExpr can refer to them, and another variable cannot.
	Defaults []EnvVar
	// FileKey resolves a fileKeyRef, and is nil if the provider cannot. An optional one may be absent.
	// Its values are treated as a Secret's.
	FileKey func(ctx context.Context, ref *v1.FileKeySelector) (value string, present bool, err error)
}

// Env is a container's environment, with every reference resolved.
type Env struct {
	// Vars holds each name once.
	Vars []EnvVar
	// Command and Args are the container's, with $(NAME) expanded.
	Command, Args []string
	// VolumeMounts are the container's, with each subPathExpr turned into a subPath.
	VolumeMounts []v1.VolumeMount
	// SecretCommand says that the first word of Command, or else of Args, holds a
	// Secret's value, and SecretSubPath that a subPath does. An error that may quote
	// such a word must not be shown: see Withhold.
	SecretCommand, SecretSubPath bool
	// SecretArgument says that any word of Command or Args holds a Secret's value.
	SecretArgument bool
}

// Withhold stands in for an error that may quote a Secret's value. It keeps the
// system's own words for the cause, if there are any.
func Withhold(err error) error {
	const withheld = "the details are withheld, as they hold a Secret's value"
	if cause, ok := errors.AsType[syscall.Errno](err); ok {
		return fmt.Errorf("%w (%s)", cause, withheld)
	}
	return errors.New(withheld)
}

// EnvVar is one resolved variable.
type EnvVar struct {
	Name, Value string
}

// encodedVar has a value that is not UTF-8, as a Secret's may be, in Bytes. JSON would alter it in a string.
type encodedVar struct {
	Name, Value string
	Bytes       []byte `json:",omitempty"`
}

// MarshalJSON keeps every byte of the value.
func (v EnvVar) MarshalJSON() ([]byte, error) {
	if utf8.ValidString(v.Value) {
		return json.Marshal(encodedVar{Name: v.Name, Value: v.Value})
	}
	return json.Marshal(encodedVar{Name: v.Name, Bytes: []byte(v.Value)})
}

// UnmarshalJSON reverses MarshalJSON.
func (v *EnvVar) UnmarshalJSON(data []byte) error {
	var encoded encodedVar
	err := json.Unmarshal(data, &encoded)
	*v = EnvVar{Name: encoded.Name, Value: encoded.Value + string(encoded.Bytes)}
	return err
}

// File is one file of a volume.
type File struct {
	// Path is relative to the volume, with forward slashes.
	Path string
	Data []byte
	Mode fs.FileMode
	// Token marks a service-account token, which only the pod's user should read. From Inputs that
	// are LastKnown it has no Data: the volume keeps the token that it has, or does without the file.
	Token bool
}

// DefaultTerminal is what container runtimes add to the environment of a terminal.
const DefaultTerminal = "TERM=xterm"

// Environ returns the variables as NAME=value.
func (e Env) Environ() []string {
	environ := make([]string, len(e.Vars))
	for i, variable := range e.Vars {
		environ[i] = variable.Name + "=" + variable.Value
	}
	return environ
}

// WithDefaults adds each NAME=value of defaults whose name environ lacks.
func WithDefaults(environ []string, defaults ...string) []string {
	environ = slices.Clip(environ)
	for _, entry := range defaults {
		name, _, _ := strings.Cut(entry, "=")
		if !slices.ContainsFunc(environ, func(set string) bool { return strings.HasPrefix(set, name+"=") }) {
			environ = append(environ, entry)
		}
	}
	return environ
}
