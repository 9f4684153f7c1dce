package benchetcd

import (
	"bufio"
	"context"
	"net/http"
	"strconv"
	"strings"
)

// Usage is what the members have used, by their own metrics.
type Usage struct {
	CPU      float64 // seconds so far, in steps of 10 ms
	Resident float64 // bytes now
	Requests float64 // gRPC messages received so far
}

// Usage leaves out a member that does not tell.
func (c *Cluster) Usage(ctx context.Context) (u Usage) {
	fields := map[string]*float64{"process_cpu_seconds_total": &u.CPU, "process_resident_memory_bytes": &u.Resident, "grpc_server_msg_received_total": &u.Requests}
	for _, url := range c.metrics {
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil) // the URL is ours
		request.Close = true
		request.Header.Set("Accept-Encoding", "identity") // compressing would cost the member CPU
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			continue
		}
		for lines := bufio.NewScanner(response.Body); lines.Scan(); {
			name, text, _ := strings.Cut(lines.Text(), " ")
			name, _, _ = strings.Cut(name, "{") // its labels
			if value, err := strconv.ParseFloat(text, 64); err == nil && fields[name] != nil {
				*fields[name] += value
			}
		}
		_ = response.Body.Close()
	}
	return u
}
