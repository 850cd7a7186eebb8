//go:build unix

// Command example-plugin is a backend for vkubelet's plugin provider. It ignores
// images and runs each container's command once, on this host, as its own user.
// Whoever can connect to it can run commands, and it forgets its jobs when it ends.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

func main() {
	address := flag.String("listen", "127.0.0.1:4000", "`address` to serve: HOST:PORT or unix:///PATH")
	flag.Parse()
	if err := serve(*address); err != nil {
		log.Fatal(err)
	}
}

func serve(address string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	syscall.Umask(0o077) // keeps other users from the socket and the Secrets
	network, scheme := "tcp", "http://"
	if path, ok := strings.CutPrefix(address, "unix://"); ok {
		network, scheme, address = "unix", "unix://", path
	}
	listener, err := net.Listen(network, address)
	if err != nil {
		return err
	}
	fmt.Println(scheme + listener.Addr().String())

	p := &plugin{jobs: map[string]*localJob{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /create", handle(p.create))
	mux.HandleFunc("POST /delete", handle(p.delete))
	mux.HandleFunc("GET /status", handle(p.status))
	mux.HandleFunc("GET /getLogs", handle(p.logs))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
	context.AfterFunc(ctx, func() { server.Close() })
	if err = server.Serve(listener); errors.Is(err, http.ErrServerClosed) {
		err = nil
	}

	p.mu.Lock() // never unlocked, so that no job starts from here on
	for _, j := range p.jobs {
		err = errors.Join(err, j.cancel(0))
	}
	return err
}

// handle decodes a call's JSON body, which the GET calls have too.
func handle[T any](call func(http.ResponseWriter, *http.Request, T) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var body T
		if err := json.NewDecoder(r.Body).Decode(&body); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		} else if err := call(w, r, body); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	}
}

type plugin struct {
	mu   sync.Mutex
	jobs map[string]*localJob // by pod UID, because names are reused
}

func (p *plugin) find(uid string) *localJob {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.jobs[uid]
}

func (p *plugin) create(w http.ResponseWriter, _ *http.Request, request createRequest) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	uid := request.Pod.Metadata.UID
	if p.jobs[uid] == nil {
		j, err := startJob(request)
		if err != nil {
			// 422 promises that nothing was started, which a 500 does not.
			http.Error(w, err.Error(), http.StatusUnprocessableEntity)
			return nil // the reply carries the error
		}
		p.jobs[uid] = j
	}
	return json.NewEncoder(w).Encode(createReply{PodUID: uid, PodJID: p.jobs[uid].id})
}

// delete answers once the job has ended, and succeeds for an unknown pod too.
func (p *plugin) delete(_ http.ResponseWriter, _ *http.Request, target pod) error {
	j := p.find(target.Metadata.UID)
	if j == nil {
		return nil
	}
	if err := j.cancel(time.Duration(target.Metadata.DeletionGracePeriodSeconds) * time.Second); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.jobs, target.Metadata.UID)
	return nil
}

// status leaves out the pods that it does not know. An empty list is the ping.
func (p *plugin) status(w http.ResponseWriter, _ *http.Request, pods []pod) error {
	reply := []podStatus{}
	for _, asked := range pods {
		if j := p.find(asked.Metadata.UID); j != nil {
			reply = append(reply, j.status())
		}
	}
	return json.NewEncoder(w).Encode(reply)
}

func (p *plugin) logs(w http.ResponseWriter, r *http.Request, request logRequest) error {
	j := p.find(request.PodUID)
	if j == nil || j.state(request.ContainerName) == (containerState{}) || request.Opts.Previous {
		http.Error(w, "no such log", http.StatusNotFound)
		return nil
	}
	file, err := os.Open(filepath.Join(j.dir, request.ContainerName+".log"))
	if err != nil {
		return err
	}
	defer file.Close()
	for tail := request.Opts.Tail; ; tail = 0 {
		ended := j.state(request.ContainerName).Terminated != nil // before the read, or the last lines could be missed
		text, err := io.ReadAll(file)
		if err != nil {
			return err
		}
		if _, err := w.Write(lastLines(text, tail)); err != nil || ended || !request.Opts.Follow {
			return err
		}
		w.(http.Flusher).Flush()
		select {
		case <-r.Context().Done():
			return nil
		case <-j.done:
			_, err := io.Copy(w, file)
			return err
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// lastLines returns all lines if n is zero, as the protocol asks.
func lastLines(text []byte, n int) []byte {
	lines := bytes.SplitAfter(text, []byte("\n"))
	if len(lines[len(lines)-1]) == 0 {
		lines = lines[:len(lines)-1]
	}
	if n <= 0 || n >= len(lines) {
		return text
	}
	return bytes.Join(lines[len(lines)-n:], nil)
}
