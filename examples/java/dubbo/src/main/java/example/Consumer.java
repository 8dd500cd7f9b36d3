package example;

import java.util.List;
import org.apache.dubbo.config.ReferenceConfig;
import org.apache.dubbo.rpc.RpcException;
import org.apache.dubbo.rpc.cluster.ClusterInvoker;

/** Prints the providers of {@link Greeter} that Dubbo would call, and their answer, whenever either changes. */
public class Consumer {
    public static void main(String[] arguments) throws InterruptedException {
        ReferenceConfig<Greeter> reference = new ReferenceConfig<>();
        reference.setInterface(Greeter.class);
        reference.setGroup(Common.GROUP);
        reference.setVersion(Common.VERSION);
        reference.setCheck(false);
        Common.bootstrap("greeter-consumer").reference(reference).start();
        Greeter greeter = reference.get();

        String last = "";
        while (true) {
            String now = "PROVIDERS " + providers(reference) + " ANSWER " + call(greeter);
            if (!now.equals(last)) {
                System.out.println(last = now);
            }
            Thread.sleep(200);
        }
    }

    private static List<String> providers(ReferenceConfig<Greeter> reference) {
        return ((ClusterInvoker<?>) reference.getInvoker()).getDirectory().getAllInvokers().stream()
                .map(invoker -> invoker.getUrl().getAddress() + "*" + invoker.getUrl().getParameter("weight", 100))
                .sorted()
                .toList();
    }

    private static String call(Greeter greeter) {
        try {
            return greeter.greet("Dubbo");
        } catch (RpcException error) {
            return "none";
        }
    }
}
