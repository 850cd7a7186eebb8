//go:build linux

package image

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
)

const maxConfigBytes = 8 << 20

// configFile has only the fields that we use, so that the others may hold anything.
type configFile struct {
	OS     string
	RootFS struct {
		DiffIDs []ggcrv1.Hash `json:"diff_ids"`
	}
	Config struct {
		User, WorkingDir, StopSignal string
		Env                          []string
		Entrypoint, Cmd              arguments
		Volumes                      map[string]json.RawMessage
	}
}

// arguments is a list, or a single one as old Docker versions wrote it.
type arguments []string

func (a *arguments) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte(`"`)) {
		data = fmt.Appendf(nil, "[%s]", data)
	}
	return json.Unmarshal(data, (*[]string)(a))
}

func (f *configFile) runConfig() ggcrv1.Config {
	c := f.Config
	volumes := map[string]struct{}{}
	for path := range c.Volumes {
		volumes[path] = struct{}{}
	}
	return ggcrv1.Config{
		User: c.User, WorkingDir: c.WorkingDir, StopSignal: c.StopSignal,
		Env: c.Env, Entrypoint: c.Entrypoint, Cmd: c.Cmd, Volumes: volumes,
	}
}

func (r *repository) config(ctx context.Context, d ggcrv1.Descriptor) (*configFile, error) {
	if d.Size > maxConfigBytes {
		return nil, fmt.Errorf("it is larger than %d bytes", maxConfigBytes)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := r.open(ctx, d)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(body)
	if err != nil {
		return nil, err
	}
	var config configFile
	return &config, json.NewDecoder(bytes.NewReader(data)).Decode(&config)
}
